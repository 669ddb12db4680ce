"""What a call, an attribute or a subscript in a body means."""

import cmath
import enum
import math
import operator
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial, reduce
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from opskit.frontend.arguments import Args, Dtypes, Keywords
from opskit.frontend.operators import Operator, operator_of
from opskit.internals.numba_frontend import (
    declared_signatures,
    is_helper,
    is_jitable,
    jitted_source,
    typing_context,
)
from opskit.internals.numba_internals import numba, types
from opskit.internals.numpy_internals import ufunc_named
from opskit.ir.builder import DOUBLE, INT64, native
from opskit.ir.graph import NoKernelError
from opskit.jit import library
from opskit.jit.arithmetic import BOOL, UFUNCS
from opskit.jit.program import WEAK, Scalar, Unsupported
from opskit.jit.promotion import UINT64, common, dtype_of, is_number, is_weak, scalars_in, type_of
from opskit.jit.sequences import (
    Range,
    Reversed,
    Row,
    Sequences,
    Zip,
    as_value,
    is_tuple,
    refuse_stand_ins,
)
from opskit.kernels.primitives import Function

_KINDS = {bool: "b", int: "biu", float: "f", complex: "c", np.integer: "iu", np.floating: "f"}
# What has attributes that are constants too. Numba has no other objects.
_NAMESPACES = ModuleType | np.ndarray | np.dtype | np.finfo | np.iinfo | enum.EnumType | enum.Enum
_SUMMARIES = ("sum", "prod", "mean", "min", "max")
_FOLDED = [slice, np.finfo, np.iinfo, np.dtype, np.array, *(getattr(np, x) for x in _SUMMARIES)]
_FOLDED += [math.factorial, math.comb, math.perm, math.isqrt]


class Bound(NamedTuple):
    """A method of a number."""

    function: Function
    operand: Any


def dtype_named(kind: Any) -> np.dtype | None:
    """That of one of NumPy's or Numba's scalar types."""
    if isinstance(kind, types.Number | types.Boolean):
        return np.dtype(str(kind))
    return np.dtype(kind) if isinstance(kind, type) and issubclass(kind, np.generic) else None


def _takes_constants(function: Any) -> bool:
    """Whether Python may make the call at once, given constants."""
    if isinstance(getattr(function, "__self__", None), np.ndarray):
        return function.__name__ in _SUMMARIES
    is_exception = isinstance(function, type) and issubclass(function, BaseException)
    return is_exception or function in _FOLDED


def _is_integer_power(x: Any, n: Any) -> bool:
    is_counter = type(n) is Scalar and is_weak(n) and n.dtype.kind == "i"
    return is_counter and dtype_of(x).kind in "fc"


class Calls(Sequences):
    """The interpreter supplies the first two methods."""

    def inline(self, function: Function, args: Args, keywords: Keywords, as_numba: bool) -> Any:
        raise NotImplementedError

    def call_numba(self, function: Any, args: Args, keywords: Keywords) -> Any:
        raise NotImplementedError

    def call(self, function: Any, args: Args, keywords: Keywords) -> Any:
        if type(function) is Bound:
            function, args = function.function, (function.operand, *args)
        if type(function) is Scalar or not isinstance(function, Hashable):
            raise Unsupported("what is called is no function")
        if _takes_constants(function) or (function is float and str in map(type, args)):
            with suppress(Unsupported):
                return self.of_constants(function, *args, **keywords)
        if isinstance(function, type) and hasattr(function, "_fields"):
            return function(*args, **keywords)
        if function is operator.contains and type(args[0]) is Range:
            function, args = library.in_range, (*args[0], args[1])
        if function in (pow, operator.pow) and len(args) == 2 and _is_integer_power(*args):
            return self.cast(self.call(library.integer_power, args, keywords), *type_of(args[0]))
        own = library.EQUIVALENTS.get(function := library.from_scipy(function), function)
        if type(own) is FunctionType and own.__module__ == library.__name__:
            return self.inline(own, args, keywords, self.as_numba)
        if type(function) is Operator and function._record.variant:
            function, args, keywords = function._with_defaults(args, keywords)
            if not keywords:
                return function._reference.definition.inline(self, args)
        if jitted_source(function):
            return self._call_jitted(function, args, keywords)
        if is_helper(function):
            return self.inline(function, args, keywords, self.as_numba or is_jitable(function))
        try:
            if not keywords and (builtin := self._builtin(function, len(args))):
                return builtin(*args)
        except NoKernelError:
            pass
        return self.call_numba(function, args, keywords)

    def _call_jitted(self, helper: Any, args: Args, keywords: Keywords) -> Any:
        """One that was given signatures converts its arguments and its result."""
        if not (declared := declared_signatures(helper)):
            return self.inline(helper.py_func, args, keywords, as_numba=True)
        given = tuple(numba.from_dtype(dtype_of(x)) for x in args)
        signature = typing_context().resolve_overload(helper, declared, given, {})
        if keywords or not signature:
            raise Unsupported(f"no signature of {helper.__name__} takes these arguments")
        args = tuple(map(self._as_declared, args, signature.args))
        return self._as_declared(self.inline(helper.py_func, args, {}, True), signature.return_type)

    def _as_declared(self, x: Any, kind: Any) -> Any:
        if is_tuple(x):
            return tuple(map(self._as_declared, x, kind))
        return x if (dtype := dtype_named(kind)) is None else self.cast(x, dtype)

    def _builtin(self, function: Any, count: int) -> Callable[..., Any] | None:
        op = library.OPERATORS.get(function, function)
        if type(op) is np.ufunc and op is ufunc_named(op.__name__):
            op = operator_of(op)
        if type(op) is Operator and op.nin == count:
            if getattr(function, "__self__", None) is cmath:
                return lambda z: self.apply(op, self._complex(z))
            return partial(self.apply, op)
        if function in UFUNCS:
            return partial(self._operator, function)
        if (dtype := dtype_named(function)) is not None and count == 1:
            return partial(self._convert, dtype)
        builtins: dict[Any, Callable[..., Any] | None] = {
            pow: partial(self.operate, operator.pow) if count == 2 else None,
            bool: self.truth,
            int: self._int,
            float: lambda x: self.cast(x, DOUBLE, WEAK if is_weak(x) else ""),
            complex: self._complex,
            operator.not_: lambda x: self.operate(operator.eq, self.truth(x), False),
            operator.is_: self._is,
            operator.is_not: lambda x, y: not self._is(x, y),
            isinstance: self._isinstance,
            type: lambda x: dtype_of(x).type,
            min: partial(self._most, operator.lt),
            max: partial(self._most, operator.gt),
            len: self.length,
            tuple: self.items,
            range: self._range,
            zip: partial(self.iterator, Zip),
            reversed: partial(self.iterator, Reversed),
        }
        return builtins.get(function)

    def of_constants(self, function: Any, *args: Any, **keywords: Any) -> Any:
        refuse_stand_ins(*args, *keywords.values())
        if scalars_in((*args, *keywords.values())):
            raise Unsupported(f"the arguments of {function.__name__} must be constants")
        return function(*args, **keywords)

    def _operator(self, function: Function, *operands: Any) -> Any:
        are_alike = set(map(type, operands)) in ({tuple}, {str})
        if are_alike and function is operator.add:
            return function(*operands)
        if are_alike and function in (operator.eq, operator.ne):
            return self.of_constants(function, *operands)
        return self.operate(function, *operands)

    def truth(self, x: Any) -> Any:
        if type(x) is Scalar:
            return self.cast(x, BOOL)
        return bool(x if x is None or is_number(x) or type(x) is str else self.length(x))

    def _convert(self, dtype: np.dtype, x: Any) -> Any:
        if dtype_of(x).kind == "c" and dtype.kind not in "bc":
            raise Unsupported(f"a complex number cannot be converted to {dtype}")
        return self.cast(x, native(dtype))

    def as_results(self, result: Any, dtypes: Dtypes | None) -> tuple[Scalar, ...]:
        """A body's results in their declared dtypes, or else in their own."""
        results = result if is_tuple(result) and result else (result,)
        if dtypes and len(dtypes) != len(results):
            raise Unsupported(f"it returns {len(results)} results, not {len(dtypes)}")
        return tuple(map(self._convert, dtypes or map(dtype_of, results), results))

    def _int(self, x: Any) -> Any:
        if type(x) is not Scalar and dtype_of(x).kind in "biuf" and np.isfinite(float(x)):
            return int(x)
        return x if dtype_of(x) == np.uint64 else self.index(self._convert(INT64, x))

    def _complex(self, real: Any, imag: Any = 0) -> Any:
        dtype, meets_as = common((real, imag, 0j), as_numba=False)
        if "c" in (dtype_of(real).kind, dtype_of(imag).kind):
            turned = self.operate(operator.mul, imag, 1j)
            return real if imag == 0 else self.operate(operator.add, real, turned)
        part = np.finfo(dtype).dtype
        return self.kernel("from_parts", (real, imag), (part, part, dtype), meets_as)

    def _is(self, x: Any, y: Any) -> bool:
        return x is y if x is None or y is None else self.of_constants(operator.is_, x, y)

    def _isinstance(self, x: Any, kinds: Any) -> bool:
        if is_tuple(kinds):
            return any(self._isinstance(x, kind) for kind in kinds)
        dtype = dtype_of(x)
        return dtype.kind in _KINDS[kinds] if kinds in _KINDS else issubclass(dtype.type, kinds)

    def _most(self, is_beyond: Function, *args: Any) -> Any:
        return reduce(partial(self.extreme, is_beyond), args if args[1:] else self.items(*args))

    def _range(self, *bounds: Any) -> Range:
        given = [self.index(self._int(x)) for x in bounds]  # Numba takes floats too
        start, stop, step, *_ = (*given, 1) if given[1:] else (0, *given, 1)
        return self.call(library.stepped_range, (start, stop, step), {})

    def attribute(self, x: Any, name: str) -> Any:
        if is_number(x) and name in ("real", "imag"):
            real, imag = self.parts(x)
            return real if name == "real" else imag or self.cast(0, *type_of(real))
        if is_number(x) and name in ("conjugate", "dtype"):
            return dtype_of(x) if name == "dtype" else Bound(np.conjugate, x)
        if isinstance(x, _NAMESPACES) or (is_tuple(x) and name in getattr(x, "_fields", ())):
            return as_value(getattr(x, name))
        raise Unsupported(f"the attribute {name} is not known")

    def subscript(self, sequence: Any, index: Any) -> Any:
        if type(sequence) is dict and not scalars_in(index):
            return as_value(sequence[index])
        is_array = isinstance(sequence, np.ndarray | Row)
        if (is_tuple(sequence) or isinstance(sequence, np.ndarray)) and not scalars_in(index):
            try:
                return sequence[index]
            except IndexError:  # which is the kernel's to raise, if it gets there
                pass
        for at in index if is_array and is_tuple(index) else [index]:
            sequence = self.item(sequence, self._position(at, self.length(sequence)))
        return sequence

    def _position(self, index: Any, length: Any) -> Scalar:
        """A bad index reads the first item, since a branch would keep the load out of SIMD code."""
        if length == 0:
            raise Unsupported("an empty sequence is indexed")
        at = self.cast(self.index(index), INT64)
        from_end = self.operate(operator.add, at, length)
        wrapped = self.select(self.operate(operator.lt, at, 0), from_end, at)
        is_bad = self.kernel("greater_equal", (wrapped, length), (UINT64, UINT64, BOOL))
        self.raise_if(is_bad, IndexError, "index is out of bounds")
        return self.index(self.select(is_bad, 0, wrapped))
