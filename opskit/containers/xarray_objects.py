"""DataArrays and Datasets."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from opskit.containers.common import first_asked, model_chunk

DEFERRABLE = xr.DataArray | xr.Dataset


def call(op: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    first = first_asked(args, xr.DataArray | xr.Dataset | xr.Variable)
    return first.__array_ufunc__(op, "__call__", *args, **keywords)


def is_plain(x: Any) -> bool:
    """Whether `x` holds a NumPy or Dask array of numbers, and no units."""
    if not isinstance(x, xr.DataArray) or not isinstance(x.dtype, np.dtype):
        return False
    return x.dtype.kind in "biufc" and type(getattr(x.data, "_meta", x.data)) is np.ndarray


def shadow(x: xr.DataArray) -> xr.DataArray:
    return x.isel(dict.fromkeys(x.dims, slice(0)))


def bare(x: Any) -> Any:
    if not is_plain(x):
        return x
    return model_chunk(x.data) if x.chunks else x.data


def lift(x: Any) -> Any:
    return x


def errors(function: Any) -> dict[str, Any]:
    return {"all": "ignore"} if hasattr(operator, function.__name__) else dict(np.geterr())


def preview(function: Any, shadows: Sequence[Any], sources: Sequence[Any]) -> Any:
    """Only if no step would drop a label, by an inner join or a conflict."""
    sizes: dict[Any, int] = {}
    labels: dict[Any, xr.Variable] = {}
    for x in sources:
        if any(sizes.setdefault(name, size) != size for name, size in x.sizes.items()):
            return None
        if not all(labels.setdefault(name, v).equals(v) for name, v in x.coords.variables.items()):
            return None
    with np.errstate(all="ignore"):  # the shadow of a scalar is not empty
        model = function(*shadows)
    return model if is_plain(model) else None


def evaluate(function: Any, leaves: Sequence[Any], shadows: Sequence[Any]) -> list[Any]:
    results = xr.apply_ufunc(
        function, *leaves, output_core_dims=[()] * len(shadows), dask="allowed", keep_attrs=True
    )
    labelled = []
    for result, model in zip(results if len(shadows) > 1 else [results], shadows, strict=True):
        result = result.transpose(*model.dims)
        result.name, result.attrs = model.name, model.attrs
        for name, coordinate in model.coords.items():
            result[name].attrs = coordinate.attrs
        labelled.append(result)
    return labelled
