"""Variables as SSA values, and the phi nodes that they need where branches meet."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from opskit.internals.numba_internals import types
from opskit.kernels.primitives import IrValue

NumbaType: TypeAlias = Any
RESULT = "<result>"  # the variable in which a branch leaves its value


class Value(NamedTuple):
    type: NumbaType  # None for a module or a function
    ir: IrValue
    known: Any = None  # the Python object, for a constant or a global


class Path(NamedTuple):
    """A way through the code so far. Its last block does not yet say where it leads."""

    block: IrValue
    variables: dict[str, Value]


class Flow:
    """The place at which a function is being written, and its variables there."""

    def __init__(self, context: Any, builder: Any, variables: dict[str, Value]) -> None:
        self.context, self.builder, self.variables = context, builder, variables

    def cast(self, value: Value, kind: NumbaType) -> IrValue:
        if value.type is kind:
            return value.ir
        if kind is types.boolean and isinstance(value.type, types.Integer):  # Numba's way is slow
            return self.builder.icmp_unsigned("!=", value.ir, value.ir.type(0))
        return self.context.cast(self.builder, value.ir, value.type, types.unliteral(kind))

    def unify(self, values: Sequence[Value]) -> NumbaType | None:
        kinds = dict.fromkeys(value.type for value in values)
        return (
            values[0].type if len(kinds) == 1 else self.context.typing_context.unify_types(*kinds)
        )

    def fork(self, test: Value) -> tuple[Path, Path]:
        """The paths on which `test` is true and false."""
        blocks = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(self.cast(test, types.boolean), *blocks)
        return Path(blocks[0], self.variables), Path(blocks[1], self.variables)

    def leave(self, result: Value | None = None) -> Path:
        return Path(self.builder.block, self.variables | ({RESULT: result} if result else {}))

    def resume(self, path: Path) -> None:
        self.builder.position_at_end(path.block)
        self.variables = dict(path.variables)

    def new_block(self, kept: dict[str, Value], changing: dict[str, NumbaType]) -> Path:
        """It starts with a phi node for each variable in `changing`."""
        self.builder.position_at_end(block := self.builder.append_basic_block())
        phis = {
            name: Value(kind, self.builder.phi(self.context.get_value_type(kind)))
            for name, kind in changing.items()
        }
        return Path(block, kept | phis)

    def jump(self, path: Path, target: Path, changing: dict[str, NumbaType]) -> None:
        self.builder.position_at_end(path.block)
        values = {name: self.cast(path.variables[name], kind) for name, kind in changing.items()}
        for name, value in values.items():
            target.variables[name].ir.add_incoming(value, self.builder.block)
        self.builder.branch(target.block)

    def join(self, paths: Sequence[Path]) -> bool:
        """Go on where the paths meet, with the variables that all have. False if there is none."""
        if len(paths) > 1:
            kept, changing = {}, {}
            for name, first in paths[0].variables.items():
                versions = [path.variables[name] for path in paths if name in path.variables]
                if len(versions) < len(paths):
                    continue
                if all(version is first for version in versions):
                    kept[name] = first
                elif (kind := self.unify(versions)) is not None:
                    changing[name] = kind
            meeting = self.new_block(kept, changing)
            for path in paths:
                self.jump(path, meeting, changing)
            self.resume(meeting)
        elif paths:
            self.resume(paths[0])
        return bool(paths)

    def result_of(self, paths: Sequence[Path]) -> Value:
        self.join(paths)
        return self.variables.pop(RESULT)
