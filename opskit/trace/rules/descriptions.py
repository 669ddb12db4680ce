"""What can be said of an array without its values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opskit.frontend.arguments import Fallback
from opskit.trace.rules.elementwise import example_of
from opskit.trace.symbols import Array, Scalar, Symbol, array
from opskit.trace.table import PENDING_ONLY, Function, rule


def _described(x: object) -> Array | Scalar:
    if not isinstance(x, Array | Scalar):
        raise Fallback("the length of a selection is needed")
    return x


def _enter(function: Callable[[Any], object], *callables: Function | str) -> None:
    rule(*callables, min_size=PENDING_ONLY)(lambda x: function(_described(x)))


_enter(lambda x: x.shape, np.shape, ".shape")
_enter(lambda x: x.ndim, np.ndim, ".ndim")
_enter(lambda x: x.size, np.size, ".size")
_enter(lambda x: x.shape[0], len)
_enter(lambda x: x.dtype, ".dtype")
_enter(lambda x: x.dtype.itemsize, ".itemsize")
_enter(lambda x: x.dtype.itemsize * x.size, ".nbytes")
_enter(lambda x: x.dtype.kind == "c", np.iscomplexobj)
_enter(lambda x: x.dtype.kind != "c", np.isrealobj)


@rule(type, min_size=PENDING_ONLY)
def type_of(x: object) -> type:
    if type(x := _described(x)) is Scalar:
        return x.kind if isinstance(x.kind, type) else x.kind.type
    if array(x).form.on_device:
        raise Fallback("type needs the real object")
    return array(x).kind


@rule(isinstance, min_size=PENDING_ONLY)
def is_instance(x: object, classes: Any) -> bool:
    return issubclass(type_of(x), classes)


@rule(np.result_type, min_size=PENDING_ONLY)
def result_type(*args: Any) -> np.dtype:
    examples: list[Any] = [example_of(_described(x)) if isinstance(x, Symbol) else x for x in args]
    return np.result_type(*examples)
