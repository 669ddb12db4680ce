"""A draw that has taken its place in the stream but has not run, for another graph to include."""

from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from opskit.random.fill import operands_of
from opskit.random.recipes import Method, Recipe
from opskit.runtime.layouts import Shape

Function = TypeVar("Function", bound=Callable[..., Any])

deferring = ContextVar("deferring", default=False)
_ELEMENTWISE: set[Callable[..., Any]] = set()


class Draw(NamedTuple):
    """What `graphs.add_draw` needs. An operand with axes may be the caller's own array."""

    shape: Shape
    dtype: np.dtype
    method: Method
    operands: tuple[np.ndarray, ...]  # the position, the key, and the parameters

    @classmethod
    def of(cls, recipe: Recipe, shape: Shape, stream: tuple[int, int]) -> Self:
        return cls(shape, recipe.dtype, recipe.method, operands_of(recipe, stream))


def elementwise(function: Function) -> Function:
    """Mark a function that returns its one draw as it is, so that the draw can be deferred."""
    _ELEMENTWISE.add(function)
    return function


def is_elementwise(callee: object) -> bool:
    function = callee.__func__ if type(callee) is MethodType else callee
    return type(function) is FunctionType and function in _ELEMENTWISE


def defer(callee: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call an elementwise draw, and get a `Draw` in place of a fresh array with axes."""
    token = deferring.set(True)
    try:
        return callee(*args, **keywords)
    finally:
        deferring.reset(token)
