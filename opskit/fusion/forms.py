"""What is known of an operand before it is computed: dtype, shape, strides and place."""

import math
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.frontend.arguments import WEAK
from opskit.runtime.layouts import Shape, fresh_layout, unreadable

REMEMBERED = 4096  # forms, and steps on them


class Form:
    """An array without its memory. Forms are shared, so that they hash by identity."""

    def __init__(self, dtype: Any, shape: Shape, strides: Shape, on_device: bool = False) -> None:
        self.dtype, self.shape, self.strides = dtype, shape, strides  # a weak scalar's is its type
        self.ndim, self.size, self.on_device = len(shape), math.prod(shape), on_device
        self.is_scalar = not shape and not on_device

    @cached_property
    def model(self) -> np.ndarray:
        """An array of this form, for NumPy to work out layouts on. It has no memory."""
        return unreadable(self.dtype, self.shape, self.strides)

    def like(self, view: np.ndarray) -> "Form":
        """That of a view of its model."""
        return form(self.dtype, view.shape, view.strides, self.on_device)


@lru_cache(REMEMBERED, typed=True)  # long and long long are equal, but differ in type
def _shared(dtype: np.dtype, shape: Shape, strides: Shape, on_device: bool, _id: int) -> Form:
    return Form(dtype, shape, strides, on_device)


def form(dtype: np.dtype, shape: Shape, strides: Shape, on_device: bool) -> Form:
    """Equality overlooks metadata, so a dtype that has any goes by its identity."""
    return _shared(dtype, shape, strides, on_device, dtype.metadata is not None and id(dtype))


SCALAR_FORMS: dict[type, Form] = {kind: Form(kind, (), ()) for kind in WEAK}
SCALAR_FORMS |= {np.dtype(c).type: Form(np.dtype(c), (), ()) for c in "?bBhHiIlLqQefdFD"}
SCALAR_FORMS[bool] = SCALAR_FORMS[np.bool]


def form_of(array: Any) -> Form:
    """`form`, with a call less: each small step comes through here."""
    dtype, on_device = array.dtype, type(array) is DeviceArray
    identity = dtype.metadata is not None and id(dtype)
    return _shared(dtype, array.shape, array.strides, on_device, identity)


@lru_cache(REMEMBERED)
def _fresh_layout(dtype: np.dtype, *operands: Form) -> tuple[Shape, Shape]:
    return fresh_layout([x.model for x in operands if not x.is_scalar], dtype, "K")


def fresh_form(dtype: np.dtype, *operands: Form) -> Form:
    """Of the result that a ufunc would allocate."""
    return form(dtype, *_fresh_layout(dtype, *operands), any(x.on_device for x in operands))
