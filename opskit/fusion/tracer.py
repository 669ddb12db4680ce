"""What a fused function gets in place of an array: NumPy's interface over a trace."""

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from opskit.fusion import calls, indexing, reductions
from opskit.fusion.arrays import Lazy
from opskit.fusion.forms import form_of
from opskit.fusion.operands import Access, hand_out

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "matmul": np.matmul,
}
_ONE_SIDED = {
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_CONVERSIONS = {
    "bool": bool,
    "int": int,
    "index": operator.index,
    "float": float,
    "complex": complex,
    "repr": repr,
    "str": str,
    "format": format,
    "contains": operator.contains,
    "delitem": operator.delitem,
}
_ELEMENTWISE = {np.where: "where", np.clip: "clip", np.round: "round", np.around: "round"}
_ELEMENTWISE[np.astype] = "astype"
_ALLOCATIONS = {np.empty_like, np.zeros_like, np.ones_like, np.full_like}
_REDUCTIONS = {getattr(np, name) for name in reductions.UFUNCS}
_DESCRIPTIONS = {np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj}
_MEMORY = {"base", "ctypes", "data", "flags", "flat", "__dlpack__", "resize"}
# pandas converts what these find to be an ndarray. Otherwise it would take a mask for labels or
# positions, and a DataFrame's operand for a list of columns.
_PANDAS_CHECKS = {"is_bool_indexer", "is_array_like_deprecate_non_pandas", "_align_for_op"}


def _is_library(frame: FrameType, own_package: str) -> bool:
    while frame.f_back and frame.f_globals.get("__name__") in ("abc", "functools"):
        frame = frame.f_back  # they ask for someone else
    if frame.f_code.co_name in _PANDAS_CHECKS:
        return False
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_installed = "-packages" in frame.f_code.co_filename
    return package == "opskit" or (is_installed and package != own_package)


def _described(name: str) -> Any:
    """An attribute that a pending value has already."""
    return property(operator.attrgetter(f"_value.{name}"), _assigning(name))


def _assigning(name: str) -> Callable[[Any, Any], None]:
    def assign(self: Any, value: Any) -> None:
        cause = f"assigning to {name} is not fused"
        self._trace.evaluate(setattr, (self, name, value), {}, Access.WRITE, cause)
        self._form = form_of(self._value)

    return assign


def _settable(name: str) -> Any:
    return property(lambda self: self.__getattr__(name), _assigning(name))


class Tracer(Lazy):
    """Behaves as its array does, during the call and after it."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 0.0
    knows_opskit = True

    dtype, shape, strides = map(_described, ("dtype", "shape", "strides"))
    ndim, size = map(_described, ("ndim", "size"))
    real, imag, flat = map(_settable, ("real", "imag", "flat"))
    __getitem__, __setitem__ = indexing.get_item, indexing.set_item

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Passes `isinstance(x, np.ndarray)`, except where compiled code may rely on that."""
        if self._form.on_device or _is_library(sys._getframe(1), self._trace.package):
            return Tracer
        return type(self._value) if self._position is None else np.ndarray

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        keywords, cause = {"dtype": dtype, "copy": copy}, "it is converted to a real array"
        return self._trace.evaluate(np.asarray, (self,), keywords, Access.KEEP, cause)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method == "reduce" and inputs[0] is self:
            result = reductions.call_method(ufunc, self, keywords)
            if result is not NotImplemented:
                return result
        return calls.call_ufunc(self._trace, ufunc, method, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if function in _ELEMENTWISE:
            return calls.call_elementwise(self._trace, _ELEMENTWISE[function], args, keywords)
        if function in _DESCRIPTIONS:
            return function._implementation(*args, **keywords)
        if function is np.result_type:
            return function(*(x.dtype if type(x) is Tracer else x for x in args))
        if args and args[0] is self:
            if function in _REDUCTIONS:
                result = reductions.call_function(function.__name__, self, args[1:], keywords)
                if result is not NotImplemented:
                    return result
            if function in _ALLOCATIONS:
                return calls.allocate_like(function, *args, **keywords)
            if function is np.copy and len(args) + len(keywords) == 1:
                return self.copy("K")
        return calls.call_plainly(self._trace, function.__name__, function, args, keywords)

    def astype(self, *args: Any, **keywords: Any) -> Any:
        if len(args) != 1 or keywords.keys() - {"copy"}:
            return _call_method(self, "astype", *args, **keywords)
        if keywords.get("copy", True) is False and np.dtype(args[0]) == self.dtype:
            return self
        return calls.call_elementwise(self._trace, "astype", (self, *args), keywords)

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **keywords: Any) -> Any:
        keywords |= {} if out is None else {"out": out}
        return calls.call_elementwise(self._trace, "clip", (self, min, max), keywords)

    def round(self, *args: Any, **keywords: Any) -> Any:
        return calls.call_elementwise(self._trace, "round", (self, *args), keywords)

    def conjugate(self, *args: Any) -> Any:
        if args or self.dtype.kind not in "biufc":
            return _call_method(self, "conjugate", *args)
        return np.conjugate(self) if self.dtype.kind == "c" else self

    conj = conjugate

    def copy(self, order: Any = "C") -> Any:
        return calls.copy(self, order)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return hand_out(self).__reduce_ex__(protocol)

    @property
    def _numba_type_(self) -> Any:
        from opskit.fusion.jitted import type_of

        return type_of(hand_out(self))

    def __getattr__(self, name: str) -> Any:
        if name in Lazy.__slots__:
            raise RuntimeError("this array was lost when its fused function failed to compute it")
        if name in ("__array_struct__", "__array_interface__"):
            # NumPy asks for these before `__array__`, and would make a view that holds on to us.
            if name not in sys._getframe(1).f_code.co_names:
                raise AttributeError(name)
            return getattr(hand_out(self), name)
        if name in reductions.UFUNCS and hasattr(np.ndarray, name):
            return partial(_call_method, self, name)
        if self._form.on_device and name != "__dict__":  # whatever its own library offers
            return getattr(hand_out(self), name)
        if name == "device":
            return "cpu"
        attribute = vars(np.ndarray).get(name)
        if attribute is None and (type(self._value) is not np.memmap or name == "__dict__"):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if attribute is None or name in _MEMORY:
            return getattr(hand_out(self), name)
        if callable(attribute):
            return partial(_call_method, self, name)
        return calls.call_plainly(self._trace, name, operator.attrgetter(name), (self,), {})


def _call_method(self: Tracer, name: str, /, *args: Any, **keywords: Any) -> Any:
    def call(array: np.ndarray, /, *args: Any, **keywords: Any) -> Any:
        return getattr(array, name)(*args, **keywords)

    if name in reductions.UFUNCS:
        result = reductions.call_function(name, self, args, keywords)
        if result is not NotImplemented:
            return result
    return calls.call_plainly(self._trace, name, call, (self, *args), keywords)


def _define(name: str, apply: Any, *, reflected: bool = False) -> None:
    def forward(self: Tracer, *others: Any) -> Any:
        return apply(self._trace, (self, *others))

    def backward(self: Tracer, other: Any) -> Any:
        return apply(self._trace, (other, self))

    setattr(Tracer, f"__{name}__", forward)
    if reflected:
        setattr(Tracer, f"__r{name}__", backward)


def _conversion(name: str, plain: Any) -> Any:
    cause = f"{name}() needs the values"
    return lambda trace, args: trace.evaluate(plain, args, {}, Access.READ, cause)


for _name, _ufunc in _ARITHMETIC.items():
    _define(_name, calls.python_operator(_ufunc, getattr(operator, f"__{_name}__")), reflected=True)
    _in_place = getattr(operator, f"__i{_name}__")
    _define(f"i{_name}", calls.python_operator(_ufunc, _in_place, in_place=True))
_define("divmod", calls.python_operator(np.divmod, divmod), reflected=True)
for _name, _ufunc in _ONE_SIDED.items():
    _define(_name, calls.python_operator(_ufunc, getattr(operator, _name)))
for _name, _plain in _CONVERSIONS.items():
    _define(_name, _conversion(_name, _plain))
