"""The values that rules compute with. They behave as NumPy's do, by way of the table of rules.

None shows an element. What a rule learns of a size or a scalar leaves a guard.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from opskit.frontend.arguments import Fallback
from opskit.schedule.forms import Form
from opskit.schedule.nodes import Window
from opskit.schedule.sizes import Int, Shape, Size, Slot, active
from opskit.trace.table import ATTRIBUTES, FUNCTIONS, METHODS, Function, rule_for

NEEDS_REDUCTION = "a reduction is needed before later steps"
ViewSteps = tuple[tuple[Callable[[Any, Any], Any], object], ...]  # each takes an array and this


def _recorded(function: Function, /, *args: object, **keywords: object) -> Any:
    if not (found := rule_for(function)):
        raise Fallback(f"{function.__name__} is not fused")
    return found.record(*args, **keywords)


class Symbol(Slot):
    """A variable of the trace. Its position is that of its first value."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: object, **keywords: object
    ) -> Any:
        return _recorded(
            ufunc if method == "__call__" else getattr(ufunc, method), *args, **keywords
        )

    def __array_function__(self, function: Function, _: object, args: Any, keywords: Any) -> Any:
        return _recorded(function, *args, **keywords)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise Fallback("an operation that is not fused needs the values")

    @property
    def hint(self) -> Any:
        raise Fallback("an array is given in place of a number")

    def __bool__(self) -> bool:
        raise Fallback("bool() needs the values")

    def __getattr__(self, name: str) -> Any:
        if name in METHODS:
            return partial(METHODS[name].record, self)
        if name in ATTRIBUTES:
            return ATTRIBUTES[name].record(self)
        raise AttributeError(name)

    if TYPE_CHECKING:  # these are added below, with the rest

        def __add__(self, other: object) -> Any: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = __getitem__ = __add__

        def __eq__(self, other: object) -> Any: ...
        def __ne__(self, other: object) -> Any: ...
        def __abs__(self) -> Any: ...
        def __invert__(self) -> Any: ...
        def __setitem__(self, key: object, value: object) -> None: ...


def _operator(name: str, is_reflected: bool = False) -> Function:
    function = abs if name == "abs" else getattr(operator, f"__{name}__")
    return lambda *x: FUNCTIONS[id(function)].record(*(x[::-1] if is_reflected else x))


for _name in "add sub mul truediv floordiv mod pow and or xor".split():  # noqa: SIM905
    setattr(Symbol, f"__{_name}__", _operator(_name))
    setattr(Symbol, f"__r{_name}__", _operator(_name, is_reflected=True))
for _name in "lt le gt ge eq ne neg abs invert getitem setitem".split():  # noqa: SIM905
    setattr(Symbol, f"__{_name}__", _operator(_name))


@dataclass(eq=False)
class Scalar(Symbol):
    """A number. It `is_known` when its step is recorded, or else it waits for a reduction."""

    position: int
    kind: type | np.dtype  # a Python number's type, or a NumPy scalar's dtype
    is_known: bool
    shape, ndim, size = (), 0, 1

    @property
    def source(self) -> str:
        is_held = not self.is_known and isinstance(self.kind, np.dtype)  # perhaps in a 0-d array
        return f"v[{self.position}]{'[()]' if is_held else ''}"

    @property
    def hint(self) -> Any:
        if not self.is_known:
            raise Fallback(NEEDS_REDUCTION)
        return active.get().values[self.position]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.kind)

    def __bool__(self) -> bool:
        truth = bool(self.hint)
        active.get().guard(self.source if truth else f"not {self.source}")
        return truth

    def __index__(self) -> int:
        return operator.index(integer(self))


@dataclass(eq=False)
class Array(Symbol):
    """A view has a `base`, whose writes it shares, and `steps` that make it from that."""

    position: int
    form: Form
    kind: type = np.ndarray
    base: "Array | None" = None
    window: Window | None = None
    steps: ViewSteps = ()
    is_writeable: bool = True

    @property
    def root(self) -> "Array":
        return self if self.base is None else self.base

    @property
    def dtype(self) -> np.dtype:
        return self.form.dtype

    @property
    def shape(self) -> Shape:
        return self.form.shape

    @property
    def ndim(self) -> int:
        return self.form.ndim

    @property
    def size(self) -> Int:
        return self.form.size


class Snapshot(NamedTuple):
    """An array as it was: the position of its base's value then, and the steps to the view."""

    position: int
    steps: ViewSteps


@dataclass(eq=False)
class Selection(Symbol):
    """`x[mask]`, whose length is not known. `values` stands for all of `x`, and `mask` is a copy.

    `key` is the same for equal masks. `source` is `x` itself, unless steps have made this one.
    """

    position: int
    values: Array
    mask: Array
    key: int
    source_array: Snapshot | None
    source_mask: Snapshot


class Opaque(Symbol):
    """A result of the call that closes a trace. No rule ever meets one."""


def array(x: object) -> Array:
    if type(x) is not Array:
        raise Fallback("an operand is no plain array")
    return x


def integer(x: object) -> Int:
    """An integer argument as a value. `operator.index` would tie the trace to the present one."""
    if isinstance(x, Scalar):
        if x.dtype.kind not in "iu":
            raise TypeError("an integer is required")
        value = int(x.hint)
        return Size.at(
            x.position if x.kind is int else active.get().define(f"int({x.source})", value)
        )
    if isinstance(x, bool | np.bool | Symbol) or not hasattr(type(x), "__index__"):
        raise TypeError("an integer is required")
    return x if isinstance(x, Size) else operator.index(x)  # type: ignore[arg-type]


def as_dtype(x: object) -> np.dtype:
    """`np.dtype` would take a symbol for its dtype, and `(float, 3)` for a pair of them."""
    if not isinstance(x, str | type | np.dtype | None):
        raise Fallback("a dtype is given in an unusual way")
    return np.dtype(x)


def literal(x: Any) -> Any:
    """An argument such as an axis, with plain ints. The trace then holds for these alone."""
    if type(x) in (tuple, list):
        return type(x)(map(literal, x))
    return operator.index(x) if isinstance(x, Symbol | Size) else x
