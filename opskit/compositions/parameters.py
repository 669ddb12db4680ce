"""The kinds of a composition's parameters. Each has a reader, which checks and normalises a value.

A reader also gets the first argument, already read. It raises Fallback for what no composition
covers, or one of REFUSALS. NumPy then runs the call, or refuses it in its own words.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.producers import is_on_device
from opskit.frontend.arguments import Fallback
from opskit.fusion.forms import SCALAR_FORMS
from opskit.fusion.tracer import ARRAYS, Tracer, form_of_operand, real
from opskit.internals.numpy_internals import NO_VALUE
from opskit.runtime.layouts import broadcast_shape

Reader = Callable[[Any, Any], Any]
REALS = "?bBhHiIlLqQefd"
NUMBERS = REALS + "FD"
LONGEST_LIST = 16  # of arrays, each of which adds steps


def _array(x: Any, _: Any = None, codes: str = NUMBERS) -> Any:
    if type(x) is Tracer and type(x.value) is not DeviceArray and not x.term:
        x = x if x.value is None else real(x)
    elif type(x) in (list, tuple) and SCALAR_FORMS.keys() >= set(map(type, x)):
        x = np.array(x)
    if not (type(x) in ARRAYS or (type(x) is Tracer and not x.term) or is_on_device(x)):
        raise Fallback(f"an argument is of type {type(x).__name__}")
    dtype = x.dtype if type(x) in ARRAYS else form_of_operand(x).dtype
    if dtype.char not in codes:
        raise Fallback(f"there is no kernel for dtype {dtype}")
    return x


def described(x: Any) -> Any:
    """What has the shape, strides and dtype of an array that has been read."""
    x = x.value if type(x) is Tracer and x.value is not None else x
    return x if type(x) in ARRAYS or isinstance(x, np.generic) else form_of_operand(x)


def _table(x: Any, _: Any, codes: str = NUMBERS) -> Any:
    if not described(x := _array(x, None, codes)).ndim:
        raise Fallback("the array has no axes")
    return x


def _plain(x: Any, _: Any) -> Any:
    """One of which NumPy's `empty_like` is as a ufunc's result."""
    dtype = described(x := _table(x, None)).dtype
    if type(x) is np.memmap or not dtype.isnative or dtype.metadata is not None:
        raise Fallback("an array is memory-mapped or byte-swapped, or has metadata")
    return x


def _operand(x: Any, _: Any) -> Any:
    return x if type(x) in SCALAR_FORMS else _array(x)


def _index(x: Any, _: Any = None) -> int:
    if isinstance(x, bool | np.bool | np.ndarray):
        raise Fallback(f"an integer is given as {type(x).__name__}")
    return operator.index(x)


def _axis(axis: Any, a: Any) -> int:
    return normalize_axis_index(_index(axis), described(a).ndim)


def _axes(axis: Any, a: Any) -> tuple[int, ...]:
    ndim = described(a).ndim
    if type(axis) is tuple:
        return normalize_axis_tuple(tuple(map(_index, axis)), ndim)
    return tuple(range(ndim)) if axis is None else (_axis(axis, a),)


def _dtype(dtype: Any, _: Any) -> np.dtype:
    if not isinstance(dtype, str | type | np.dtype):
        raise Fallback("a dtype is given in an unusual way")
    if (dtype := np.dtype(dtype)).char not in NUMBERS or not dtype.isnative:
        raise Fallback(f"there is no kernel for dtype {dtype}")
    return dtype


def _flag(x: Any, _: Any) -> bool:
    if type(x) not in (bool, int):
        raise Fallback(f"a flag is given as {type(x).__name__}")
    return bool(x)


def _real(x: Any, _: Any) -> Any:
    if type(x) not in SCALAR_FORMS or isinstance(x, complex | np.complexfloating):
        raise Fallback(f"a real number is given as {type(x).__name__}")
    return x


def _scalar(x: Any, _: Any) -> Any:
    if not (x is None or type(x) in SCALAR_FORMS or isinstance(x, np.generic)):
        raise Fallback(f"a scalar is given as {type(x).__name__}")
    return x


def _mask(where: Any, a: Any) -> Any:
    where = np.array(where) if type(where) in (bool, np.bool) else _array(where, None, "?")
    if broadcast_shape(described(where).shape, described(a).shape) != described(a).shape:
        raise ValueError("the mask does not broadcast to the array's shape")
    return where


def _out(out: Any, _: Any) -> Any:
    if type(out) in (list, tuple):
        raise Fallback("the output is not an array")
    return _array(out, None, NUMBERS + "mM")


def _integers(x: Any, _: Any) -> tuple[int, ...]:
    return tuple(map(_index, x)) if type(x) in (list, tuple) else (_index(x),)


def _list_of(reader: Reader) -> Reader:
    def read(items: Any, a: Any) -> list[Any]:
        if type(items) not in (list, tuple) or len(items) > LONGEST_LIST:
            raise Fallback("a list is long, or is of another type")
        return [reader(x, a) for x in items]

    return read


def _or_else(default: Any, reader: Reader) -> Reader:
    """For a parameter that may be left out."""
    return lambda x, a: default if x is NO_VALUE or x is default else reader(x, a)


Array = Annotated[Any, _table]  # of numbers, with an axis at least
Reals = Annotated[Any, partial(_table, codes=REALS)]
Ordered = Annotated[Any, partial(_table, codes=REALS + "mM")]
Summable = Annotated[Any, partial(_table, codes=NUMBERS + "m")]
Plain = Annotated[Any, _plain]
Plains = Annotated[Any, _list_of(_plain)]
Operands = Annotated[Any, _list_of(_operand)]
Operand = Annotated[Any, _operand]  # an array or a scalar
OptionalOperand = Annotated[Any, _or_else(None, _operand)]
Integer = Annotated[int, _index]
Axis = Annotated[int, _axis]  # not negative
OptionalAxis = Annotated[Any, _or_else(None, _axis)]
Axes = Annotated[Any, _axes]  # a tuple of distinct axes, none negative
OptionalAxes = Annotated[Any, _or_else(None, _axes)]  # the same, or None
Dtype = Annotated[Any, _or_else(None, _dtype)]
Flag = Annotated[bool, _or_else(False, _flag)]
Real = Annotated[Any, _real]
OptionalReal = Annotated[Any, _or_else(None, _real)]
Initial = Annotated[Any, _or_else(NO_VALUE, _scalar)]
Mask = Annotated[Any, _or_else(True, _mask)]  # or bools that broadcast to the first argument
Out = Annotated[Any, _or_else(None, _out)]
Edge = Annotated[Any, _or_else(NO_VALUE, _operand)]
Integers = Annotated[Any, _integers]  # a tuple
OptionalIntegers = Annotated[Any, _or_else(None, _integers)]
RealList = Annotated[Any, _list_of(_real)]
Anything = Annotated[Any, lambda x, _: x]
