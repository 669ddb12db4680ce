"""Lets a function compiled by Numba take a tracer as the array that it is."""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.boxing import unbox_array
from numba.extending import models, register_model, unbox


class TracerType(types.Array):
    """An array in all but how it is taken out of its Python object."""


register_model(TracerType)(models.ArrayModel)


def type_of(array: np.ndarray) -> TracerType:
    real = numba.typeof(array)
    name = f"tracer for {real}"
    return TracerType(real.dtype, real.ndim, real.layout, not real.mutable, name, real.aligned)


@unbox(TracerType)
def _unbox(kind: TracerType, tracer: Any, context: Any) -> Any:
    array = context.pyapi.call_method(tracer, "__array__")  # which typing has evaluated
    native = unbox_array(kind, array, context)
    context.pyapi.decref(array)
    return native
