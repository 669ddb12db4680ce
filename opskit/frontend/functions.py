"""`where`, `clip`, `round` and `astype`. Each restates its call as one of an operator."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_operand
from opskit.backends.cuda.producers import is_on_device
from opskit.backends.streams import whole
from opskit.frontend import formulas
from opskit.frontend.arguments import WEAK, Fallback, with_array_first
from opskit.frontend.explain import Explanation, explain_call
from opskit.frontend.fallback import call_numpy, fall_back
from opskit.frontend.operators import operator_of
from opskit.frontend.policy import is_small
from opskit.internals.numpy_internals import ufunc_named
from opskit.ir.graph import NoKernelError, code_of
from opskit.kernels.installed_numpy import RELEASE
from opskit.runtime.options import current

Call = functools.partial[Any]
_ABSENT: Any = object()
_CLIPPING = {  # by whether there is a lower and an upper bound
    (False, False): operator_of(np.positive),
    (True, False): operator_of(np.maximum),
    (False, True): operator_of(np.minimum),
    (True, True): operator_of(ufunc_named("clip")),
}


class _Unchanged(Fallback):
    """The first argument is the answer."""


class Function:
    """A NumPy function's signature and answers, computed by opskit's kernels."""

    def __init__(self, restate: Callable[..., Call]) -> None:
        self.__name__ = self.__qualname__ = restate.__name__
        self._restate, self._numpy = restate, getattr(np, restate.__name__)
        self.__module__, self.__doc__ = "opskit", self._numpy.__doc__
        try:
            self.__signature__ = inspect.signature(self._numpy)
        except ValueError:  # `where` has none before NumPy 2.4
            self.__signature__ = inspect.signature(restate)

    def restate(self, /, *args: Any, **keywords: Any) -> Call:
        """The operator's call that gives the same answer. Raises Fallback if there is none."""
        try:
            return self._restate(*args, **keywords)
        except NoKernelError as error:
            raise Fallback(error) from error
        except (TypeError, ValueError, OverflowError) as error:
            raise Fallback(f"the call is left to NumPy to refuse: {error}") from error

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if self.__name__ not in ("astype", "bincount"):  # which read a list in their own ways
            args = with_array_first(args)
        if is_small(args, keywords, current.get(), {}, ""):
            return call_numpy(self._numpy, args, keywords)
        why: BaseException | str = "its operator has no kernel for this call"
        try:
            result = self.restate(*args, **keywords)()
        except _Unchanged:
            return args[0] if args else keywords["a"]
        except Fallback as error:
            result, why = NotImplemented, error.__cause__ or error
        try:
            if result is not NotImplemented:
                return result
            keywords = {name: whole(x) for name, x in keywords.items()}
            return fall_back(self._numpy, (*map(whole, args),), keywords, why)
        finally:
            del why  # its traceback holds this frame, and so would keep the arguments in a cycle

    def __repr__(self) -> str:
        return f"<opskit function {self.__name__!r}>"

    def __reduce__(self) -> str:
        return self.__name__


@explain_call.register(Function)
def _explain_function(function: Function, /, *args: Any, **keywords: Any) -> Explanation:
    try:
        call = function.restate(*args, **keywords)
    except Fallback as why:
        return Explanation("numpy", str(why))
    return explain_call(call.func, *call.args, **call.keywords)


def _check_overrides(x: Any, *methods: str) -> None:
    if not (type(x) is np.ndarray or isinstance(x, (*WEAK, np.generic)) or is_on_device(x)):
        for name in ("__array_function__", *methods):
            default = getattr(np.ndarray, name)
            if getattr(type(x), name, default) is not default:
                raise Fallback(f"{type(x).__name__} overrides {name}")


def _array(x: Any, *methods: str) -> Any:
    """`x` as an array, unless its type has its own idea of the call."""
    _check_overrides(x, *methods)
    if hasattr(x, "__array_wrap__") and not (
        isinstance(x, np.ndarray | np.generic) or is_on_device(x)
    ):
        raise Fallback(f"{type(x).__name__} wraps the result in its own way")
    return DeviceArray(x) if is_on_device(x) else np.asanyarray(x)


def _plain(x: Any) -> Any:
    _check_overrides(x)
    return x if isinstance(x, (*WEAK, np.generic)) else as_operand(x)


def _is_usual(x: Any, dtype: np.dtype) -> bool:
    """Whether an operator's fresh result is also what NumPy's functions would allocate."""
    if type(x) is DeviceArray:
        return True
    is_bare = dtype.isnative and dtype.metadata is None
    return not x.ndim or (type(x) is np.ndarray and x.flags.forc and is_bare)


def _like(x: Any, dtype: np.dtype) -> dict[str, Any]:
    return {} if _is_usual(x, dtype) else {"out": np.empty_like(x, dtype)}


def _wrapped(x: Any, dtype: np.dtype) -> Any:
    """`np.where` casts a Python int as an int64, where an operator would refuse or round it."""
    if type(x) is int and (dtype.kind in "iu" or abs(x) > 2**53):
        return np.where(True, x, np.zeros((), dtype))[()]
    return x


@Function
def where(condition: Any, /, *choices: Any) -> Call:
    if not choices:
        raise Fallback("finding the indices of true elements is not elementwise")
    condition, x, y = map(_plain, (condition, *choices))
    dtype = np.result_type(x, y)
    code_of(dtype)
    keywords = {} if any(map(np.ndim, (condition, x, y))) else {"out": ...}
    return Call(formulas.CHOOSE, condition, _wrapped(x, dtype), _wrapped(y, dtype), **keywords)


@Function
def clip(
    a: Any, a_min: Any = _ABSENT, a_max: Any = _ABSENT, out: Any = None, **keywords: Any
) -> Call:
    low, high = a_min, a_max
    if a_min is _ABSENT and a_max is _ABSENT:
        low, high = keywords.pop("min", None), keywords.pop("max", None)
    if low is _ABSENT or high is _ABSENT or keywords.keys() & {"min", "max"}:
        raise TypeError("give both a_min and a_max, or else min and max")
    a = _array(a, "clip")
    for other in (low, high, out):
        _check_overrides(other)
    if a.dtype.kind in "iu":  # a Python int that bounds nothing need not fit the dtype
        limits = np.iinfo(a.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if keywords or out is not None:
        keywords["out"] = out
    bounds = [bound for bound in (low, high) if bound is not None]
    return Call(_CLIPPING[low is not None, high is not None], a, *bounds, **keywords)


def _power_of_ten(exponent: int) -> float:
    """Rounded at every step, as NumPy's is: from 23 on, that is not always the nearest float."""
    power = 1.0
    for _ in range(min(exponent, 309)):
        power *= 10
    return power


@Function
def round(a: Any, decimals: Any = 0, out: Any = None) -> Call:
    is_array = isinstance(a, np.ndarray) and a.ndim
    a, decimals = _array(a, "round"), operator.index(decimals)
    out = DeviceArray(out) if is_on_device(out) else out
    if abs(decimals) >= 2**31 or (out is not None and getattr(out, "size", None) != a.size):
        raise ValueError("decimals is beyond a C int, or out is no array of the right size")
    kind, given = a.dtype.kind, {} if out is None else {"out": out}
    if kind in "iu" and decimals >= 0:
        if is_array and not given and RELEASE < (2, 4):
            raise _Unchanged("this NumPy returns integers as they are, with no copy")
        if given and not np.can_cast(a.dtype, out.dtype, "same_kind"):
            raise TypeError("out cannot hold the integers")
        return Call(formulas.CAST, a, a.dtype.type(), **given or _like(a, a.dtype))
    if kind == "c":
        given = given or _like(a, a.dtype)
    elif decimals == 0:
        return Call(operator_of(np.rint), a, **given)
    elif given and out.dtype.kind not in "fc":
        raise TypeError("out cannot hold the scaled numbers")
    elif not given and not _is_usual(a, a.dtype):
        given = {"out": np.empty(a.shape, a.dtype, "F" if a.flags.fnc else "C")}
    scale = _power_of_ten(abs(decimals))
    rounding = formulas.ROUND_TO_TENS if decimals < 0 else formulas.ROUND_TO_PLACES
    return Call(rounding, a, scale, scale, **given)


@Function
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Call:
    _check_overrides(x, "astype")
    x = DeviceArray(x) if is_on_device(x) else x
    if not isinstance(x, np.ndarray | np.generic | DeviceArray) or device not in (None, "cpu"):
        raise TypeError("x is no array, or the device is unknown")
    dtype = np.dtype(dtype)
    code_of(dtype)
    if dtype.kind in "mM" and x.dtype.kind in "mM":
        dtype = np.empty(0, x.dtype).astype(dtype).dtype  # a generic unit stands for x's own
    if not copy and dtype == x.dtype:
        raise _Unchanged("there is nothing to convert or copy")
    is_zero_dimensional = isinstance(x, np.ndarray) and not x.ndim  # and so stays an array
    given = {"out": np.empty_like(x, dtype)} if is_zero_dimensional else _like(x, dtype)
    return Call(formulas.CAST, x, np.zeros((), dtype)[()], **given)
