"""Builds graphs in NumPy's terms: operators on dtypes, casts and masks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from opskit.ir.graph import (
    BLOCK,
    UNWATCHED,
    Apply,
    Constant,
    Gather,
    Graph,
    Index,
    Lane,
    Load,
    Node,
    NoKernelError,
    Nonzero,
    Scalar,
    Value,
    code_of,
    literal,
)
from opskit.ir.time_units import unit_ratio
from opskit.kernels.record import Kernel, record_of

HALF, SINGLE, DOUBLE, INT64, TIMEDELTA = map(np.dtype, "efdqm")


def loop_of(inputs: Sequence[np.dtype], outputs: Sequence[np.dtype]) -> str:
    return "->".join("".join(map(code_of, side)) for side in (inputs, outputs))


def find_kernel(name: str, loop: str) -> Kernel:
    if not (found := record_of(name).kernels.get(loop)):
        raise NoKernelError(f"there is no kernel for {name} on {loop}")
    return found


def native(dtype: np.dtype) -> np.dtype:
    """`dtype` in native byte order. Raises NoKernelError if kernels cannot take it."""
    code_of(dtype)
    return dtype if dtype.isnative else dtype.newbyteorder()


class Builder:
    """Collects nodes, and merges equal ones. A call takes the current `step` and `mask`."""

    def __init__(self) -> None:
        self.step = 0
        self.mask: Value | None = None
        self._nodes: dict[tuple[Node, tuple[np.dtype, ...]], int] = {}
        self._stores: list[tuple[int, Value]] = []
        self._store_masks: list[tuple[int, Value]] = []

    @classmethod
    def resume(cls, graph: Graph) -> "Builder":
        """A builder that has the nodes of `graph`, so that its values stay valid, but no stores."""
        builder = cls()
        pairs = zip(graph.nodes, graph.dtypes, strict=True)
        builder._nodes = {pair: number for number, pair in enumerate(pairs)}
        return builder

    def load(self, slot: int, dtype: np.dtype, increment: int = 0) -> Value:
        return self._add(Load(slot, increment), native(dtype))[0]

    def scalar(self, slot: int, dtype: np.dtype) -> Value:
        return self._add(Scalar(slot), native(dtype))[0]

    def constant(self, number: complex, dtype: np.dtype) -> Value:
        """A float16 is given by its bits, a datetime or timedelta by its int64 count."""
        return self._add(Constant(literal(number)), dtype)[0]

    def index(self) -> Value:
        return self._add(Index(), INT64)[0]

    def nonzero(self, slot: int) -> Value:
        return self._add(Nonzero(slot), INT64)[0]

    def gather(self, slot: int, offset: Value, dtype: np.dtype) -> Value:
        return self._add(Gather(slot, offset), dtype)[0]

    def store(self, slot: int, value: Value, mask: Value | None = None) -> None:
        """Where `mask` is false, the element is not written: another thread may be writing it."""
        self._stores.append((slot, value))
        if mask:
            self._store_masks.append((slot, mask))

    def finish(self, underflow: bool = False) -> Graph:
        nodes, dtypes = zip(*self._nodes, strict=True) if self._nodes else ((), ())
        return Graph(nodes, dtypes, tuple(self._stores), underflow, tuple(self._store_masks))

    def apply(
        self, name: str, operands: Sequence[Value], results: Sequence[np.dtype]
    ) -> tuple[Value, ...]:
        """Operator `name` on operands that already have its loop's dtypes."""
        loop = loop_of([operand.dtype for operand in operands], results)
        if "e" not in loop or find_kernel(name, loop).raw_halves:
            find_kernel(name, loop)
            return self._add(Apply(name, loop, tuple(operands), self.step, self.mask), *results)
        wide = self.apply(
            name,
            [self.cast(x, SINGLE) if x.dtype == HALF else x for x in operands],
            [SINGLE if dtype == HALF else dtype for dtype in results],
        )
        return tuple(map(self.cast, wide, results))

    def call(self, name: str, result: np.dtype, *operands: Value) -> Value:
        """`apply` for an operator with one result."""
        return self.apply(name, operands, [result])[0]

    def lane(self, name: str, block: str, result: np.dtype, first: Value, *scalars: Value) -> Value:
        """Kernel `name` of `first` plus the index; `block` gives BLOCK bytes of such results."""
        number = self.call("add", first.dtype, first, self.cast(self.index(), first.dtype))
        dtypes = [operand.dtype for operand in (number, *scalars)]
        loop = loop_of(dtypes, [result])
        block_loop = loop_of(dtypes, [np.dtype("Q")] * (BLOCK // 8))
        node = Lane(name, loop, (number, *scalars), block=block, block_loop=block_loop, first=first)
        return self._add(node, result)[0]

    def splice(
        self, graph: Graph, inputs: Mapping[int, Value], tables: Mapping[int, int] | None = None
    ) -> list[Value]:
        """Inline `graph`, with `inputs` in its slots, and return the values that it stores.

        Its steps are numbered on from the builder's `step`. `tables` renumbers gathers' slots.
        A masked store gives its slot's input where the mask is false.
        """
        copies: list[tuple[Value, ...]] = []

        def copy_of(value: Value) -> Value:
            return copies[value.node][value.part]._replace(dtype=value.dtype)

        for node, dtypes in zip(graph.nodes, graph.dtypes, strict=True):
            if isinstance(node, Load | Scalar):
                copies.append((inputs[node.slot],))
                continue
            if isinstance(node, Gather) and tables:
                node = Gather(tables[node.slot], copy_of(node.offset))
            if isinstance(node, Nonzero) and tables:
                node = Nonzero(tables[node.slot])
            if isinstance(node, Apply):
                step = UNWATCHED if UNWATCHED in (self.step, node.step) else self.step + node.step
                operands = tuple(map(copy_of, node.operands))
                mask = copy_of(node.mask) if node.mask else self.mask
                node = replace(node, operands=operands, step=step, mask=mask)
            if isinstance(node, Lane):
                node = replace(node, first=copy_of(node.first))
            copies.append(self._add(node, *dtypes))
        stored = {slot: copy_of(value) for slot, value in graph.stores}
        for slot, mask in graph.store_masks:
            stored[slot] = self.call(
                "where", stored[slot].dtype, copy_of(mask), stored[slot], inputs[slot]
            )
        return list(stored.values())

    def cast(self, value: Value, dtype: np.dtype) -> Value:
        """`astype`, as a chain of the conversions that have kernels."""
        source, dtype = value.dtype, native(dtype)
        if source == dtype:
            return value
        if source.kind in "mM" or dtype.kind in "mM":
            return self._cast_time(value, dtype)
        if source == HALF:
            return self.cast(self.call("widen", SINGLE, value), dtype)
        if dtype.kind == "c":
            part = np.finfo(dtype).dtype
            real, imag = self.parts(value)
            imag = self.constant(0, part) if imag is None else self.cast(imag, part)
            return self.call("from_parts", dtype, self.cast(real, part), imag)
        if source.kind == "c" and dtype.kind != "b":
            return self.cast(self.parts(value)[0], dtype)
        if dtype == HALF:
            value = value if source.kind == "f" else self.cast(value, SINGLE)
            return self.call("narrow", HALF, value)
        return self.call("cast", dtype, value)

    def _cast_time(self, value: Value, dtype: np.dtype) -> Value:
        source = value.dtype
        if dtype.kind not in "mM":
            return self.cast(value._replace(dtype=INT64), dtype)
        if source.kind in "biu":
            value = self.cast(value, INT64)
        elif source.kind in "fc":
            value = self.call("cast", TIMEDELTA, self.cast(value, DOUBLE))
        elif (ratio := unit_ratio(source, dtype)) != 1:
            top, bottom = (self.constant(n, INT64) for n in ratio.as_integer_ratio())
            delta = value._replace(dtype=TIMEDELTA)
            if ratio.denominator == 1:
                value = self.call("multiply", TIMEDELTA, delta, top)
            else:
                value = self.call("rescale", TIMEDELTA, delta, top, bottom)
        return value._replace(dtype=dtype)

    def parts(self, value: Value) -> tuple[Value, Value | None]:
        if value.dtype.kind != "c":
            return value, None
        part = np.finfo(value.dtype).dtype
        return self.call("real_part", part, value), self.call("imaginary_part", part, value)

    def _add(self, node: Node, *dtypes: np.dtype) -> tuple[Value, ...]:
        number = self._nodes.setdefault((node, dtypes), len(self._nodes))
        return tuple(Value(number, part, dtype) for part, dtype in enumerate(dtypes))
