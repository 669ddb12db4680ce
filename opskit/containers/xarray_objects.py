"""DataArrays and Datasets."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import xarray as xr

from opskit.containers import container_base
from opskit.containers.common import model_chunk

if TYPE_CHECKING:
    from opskit.frontend.operators import Operator

TRACED = xr.DataArray | xr.Dataset


def call(op: "Operator", args: Sequence[object], keywords: Mapping[str, object]) -> Any:
    first = next(x for x in args if isinstance(x, xr.DataArray | xr.Dataset | xr.Variable))
    return first.__array_ufunc__(op, "__call__", *args, **keywords)


def is_plain(x: object) -> TypeGuard[xr.DataArray]:
    """Whether `x` holds a NumPy or Dask array of numbers, and no units."""
    if not isinstance(x, xr.DataArray) or not isinstance(x.dtype, np.dtype):
        return False
    if any(map(container_base, map(type, (x.variable, x.data)))):
        return False
    return x.dtype.kind in "biufc" and type(getattr(x.data, "_meta", x.data)) is np.ndarray


def shadow(x: xr.DataArray) -> xr.DataArray:
    return x.isel(dict.fromkeys(x.dims, slice(0)))


def bare(x: object) -> object:
    if not is_plain(x):
        return x
    return model_chunk(x.data) if x.chunks else x.data


def lift(x: object) -> object:
    return x


def errors(function: Callable[..., Any]) -> dict[str, object]:
    return {"all": "ignore"} if hasattr(operator, function.__name__) else dict(np.geterr())


def preview(
    function: Callable[..., Any], shadows: Sequence[object], sources: Sequence[xr.DataArray]
) -> xr.DataArray | None:
    """Only if no step would drop a label, by an inner join or a conflict."""
    sizes: dict[Hashable, int] = {}
    labels: dict[Hashable, xr.Variable] = {}
    for x in sources:
        if any(sizes.setdefault(name, size) != size for name, size in x.sizes.items()):
            return None
        if not all(labels.setdefault(name, v).equals(v) for name, v in x.coords.variables.items()):
            return None
    with np.errstate(all="ignore"):  # the shadow of a scalar is not empty
        model = function(*shadows)
    return model if is_plain(model) else None


def evaluate(
    function: Callable[..., Any], leaves: Sequence[xr.DataArray], shadows: Sequence[xr.DataArray]
) -> list[xr.DataArray]:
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
