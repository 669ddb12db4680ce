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

from opskit.frontend.arguments import Fallback
from opskit.internals.numpy_internals import NO_VALUE
from opskit.schedule import forms
from opskit.schedule.sizes import Int, Shape
from opskit.trace import symbols
from opskit.trace.inputs import known_array
from opskit.trace.operands import NUMBERS as NUMBER_TYPES
from opskit.trace.rules.elementwise import kind_of, operand
from opskit.trace.rules.views import shape_of
from opskit.trace.symbols import Scalar, as_dtype, integer, literal

Reader = Callable[[Any, Any], Any]
REALS = "?bBhHiIlLqQefd"
NUMBERS = REALS + "FD"
MAX_LIST = 16  # of arrays, each of which adds steps


def _array(x: object, _: object = None, codes: str = NUMBERS) -> symbols.Array:
    if type(x := operand(x)) is not symbols.Array:
        raise Fallback("an argument is no array")
    if x.dtype.char not in codes:
        raise Fallback(f"there is no kernel for dtype {x.dtype}")
    return x


def table(x: object, _: object = None, codes: str = NUMBERS) -> symbols.Array:
    if not (x := _array(x, None, codes)).ndim:
        raise Fallback("the array has no axes")
    return x


def plain(x: object, _: object = None) -> symbols.Array:
    """One of which NumPy's `empty_like` is as a ufunc's result."""
    x = table(x)
    if x.kind is np.memmap or not x.dtype.isnative or x.dtype.metadata is not None:
        raise Fallback("an array is memory-mapped or byte-swapped, or has metadata")
    return x


def is_scalar(x: object) -> bool:
    return type(x) in NUMBER_TYPES or type(x) in (Scalar, bool)


def _operand(x: object, _: object) -> object:
    return x if is_scalar(x) else _array(x)


def _index(x: object, _: object = None) -> int:
    return operator.index(integer(x))


def _axis(axis: object, a: symbols.Array) -> int:
    return normalize_axis_index(_index(axis), a.ndim)


def _axes(axis: object, a: symbols.Array) -> forms.Axes:
    if type(axis) is tuple:
        return normalize_axis_tuple(tuple(map(_index, axis)), a.ndim)
    return tuple(range(a.ndim)) if axis is None else (_axis(axis, a),)


def _dtype(dtype: object, _: object) -> np.dtype:
    if (dtype := as_dtype(dtype)).char not in NUMBERS or not dtype.isnative:
        raise Fallback(f"there is no kernel for dtype {dtype}")
    return dtype


def _flag(x: object, _: object) -> bool:
    return x if type(x) is bool else bool(_index(x))


def _real(x: object, _: object) -> object:
    if not is_scalar(x) or np.dtype(kind_of(x)).kind not in "biuf":
        raise Fallback("a real number is given as something else")
    return x


def _scalar(x: object, _: object) -> object:
    if not (x is None or is_scalar(x)):
        raise Fallback("a scalar is given as something else")
    return x


def _mask(where: object, a: symbols.Array) -> symbols.Array:
    where = known_array(np.array, [where]) if is_scalar(where) else where
    if forms.broadcast_shape((where := _array(where, None, "?")).shape, a.shape) != a.shape:
        raise ValueError("the mask does not broadcast to the array's shape")
    return where


def _out(out: object, _: object) -> symbols.Array:
    return _array(symbols.array(out), None, NUMBERS + "mM")


def _list_of(reader: Reader) -> Reader:
    def read(items: object, a: object) -> list[object]:
        if not isinstance(items, list | tuple) or len(items) > MAX_LIST:
            raise Fallback("a list is long, or is of another type")
        return [reader(x, a) for x in items]

    return read


def _or_else(default: object, reader: Reader) -> Reader:
    """For a parameter that may be left out."""
    return lambda x, a: default if x is NO_VALUE or x is default else reader(x, a)


Array = Annotated[symbols.Array, table]  # of numbers, with an axis at least
Reals = Annotated[symbols.Array, partial(table, codes=REALS)]
Ordered = Annotated[symbols.Array, partial(table, codes=REALS + "mM")]
Summable = Annotated[symbols.Array, partial(table, codes=NUMBERS + "m")]
Plain = Annotated[symbols.Array, plain]
Plains = Annotated[list[symbols.Array], _list_of(plain)]
Operands = Annotated[list[Any], _list_of(_operand)]
Operand = Annotated[Any, _operand]  # an array or a scalar
OptionalOperand = Annotated[Any, _or_else(None, _operand)]
Integer = Annotated[int, _index]  # the trace holds for this one alone
Count = Annotated[Int, lambda x, _: integer(x)]  # or for any
Counts = Annotated[Shape, lambda x, _: shape_of(x)]
Axis = Annotated[int, _axis]  # not negative
OptionalAxis = Annotated[int | None, _or_else(None, _axis)]
Axes = Annotated[forms.Axes, _axes]  # distinct, and none negative
OptionalAxes = Annotated[forms.Axes | None, _or_else(None, _axes)]
Dtype = Annotated[np.dtype | None, _or_else(None, _dtype)]
Flag = Annotated[bool, _or_else(False, _flag)]
Real = Annotated[Any, _real]
OptionalReal = Annotated[Any, _or_else(None, _real)]
RealList = Annotated[list[Any], _list_of(_real)]
Initial = Annotated[object, _or_else(NO_VALUE, _scalar)]
Mask = Annotated[Any, _or_else(True, _mask)]  # or bools that broadcast to the first argument
Out = Annotated[symbols.Array | None, _or_else(None, _out)]
Edge = Annotated[Any, _or_else(NO_VALUE, _operand)]
Literal = Annotated[Any, lambda x, _: literal(x)]  # a string, None, or integers
Anything = Annotated[Any, lambda x, _: x]
