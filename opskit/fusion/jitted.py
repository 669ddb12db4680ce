"""Lets a function compiled by Numba take a stand-in as the array that it is."""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.boxing import unbox_array
from numba.extending import models, register_model, unbox


class StandInType(types.Array):
    """An array in all but how it is taken out of its Python object."""


register_model(StandInType)(models.ArrayModel)


def type_of(array: np.ndarray) -> StandInType:
    real = numba.typeof(array)
    name = f"stand-in for {real}"
    return StandInType(real.dtype, real.ndim, real.layout, not real.mutable, name, real.aligned)


@unbox(StandInType)
def _unbox(kind: StandInType, stand_in: Any, context: Any) -> Any:
    array = context.pyapi.call_method(stand_in, "__array__")  # which typing has evaluated
    native = unbox_array(kind, array, context)
    context.pyapi.decref(array)
    return native
