"""A draw as a Dask array. Each chunk computes its own part of the one stream."""

import itertools
import math
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from opskit.containers.dask_objects import Task
from opskit.random.recipes import Recipe
from opskit.runtime.options import Options, current


def _offsets(corner: list[int], extents: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    """What takes an index in the chunk to the index in the whole, both in C order."""
    offsets = np.zeros((), "q")
    for axis, (start, extent) in enumerate(zip(corner, extents, strict=True)):
        stride = math.prod(shape[axis + 1 :])
        gap = stride - math.prod(extents[axis + 1 :])
        offsets = offsets + start * stride
        if gap and extent > 1:
            offsets = offsets + gap * np.arange(extent).reshape(-1, *[1] * len(shape[axis + 1 :]))
    return np.asarray(offsets, "Q")


def _draw_chunk(
    *parameters: np.ndarray,
    recipe: Recipe,
    stream: tuple[int, int],
    edges: tuple[tuple[int, ...], ...],
    options: Options,
    block_id: tuple[int, ...],
) -> np.ndarray:
    from opskit.random.fill import fill  # loads Numba

    corner = [axis[at] for axis, at in zip(edges, block_id, strict=True)]
    extents = tuple(axis[at + 1] - axis[at] for axis, at in zip(edges, block_id, strict=True))
    out = np.empty(extents, recipe.dtype)
    offsets = _offsets(corner, extents, tuple(axis[-1] for axis in edges))
    recipe = recipe._replace(parameters=parameters or recipe.parameters)
    Task(fill, {}, options)(out, recipe, stream, offsets)
    return out


def draw_lazily(
    recipe: Recipe, shape: tuple[int, ...], chunks: Any, stream: tuple[int, int]
) -> da.Array:
    chunks = normalize_chunks(chunks, shape, dtype=recipe.dtype)
    if any(extent < 0 for axis in chunks for extent in axis):
        raise ValueError(f"chunks must not be negative: {chunks}")
    parameters = []
    if any(x.ndim for x in recipe.parameters):  # each task then carries only its own bounds
        parameters = [_spread(x, shape, chunks) for x in recipe.parameters]
        recipe = recipe._replace(parameters=())
    return da.map_blocks(
        _draw_chunk,
        *parameters,
        chunks=chunks,
        meta=np.empty((0,) * len(shape), recipe.dtype),
        dtype=recipe.dtype,
        recipe=recipe,
        edges=tuple((0, *itertools.accumulate(axis)) for axis in chunks),
        options=current.get(),
        stream=stream,
    )


def _spread(values: np.ndarray, shape: tuple[int, ...], chunks: Any) -> da.Array:
    values = values.reshape((1,) * (len(shape) - values.ndim) + values.shape)
    own = [axis if n == sum(axis) else (1,) for n, axis in zip(values.shape, chunks, strict=True)]
    return da.broadcast_to(da.from_array(values, tuple(own)), shape, chunks)
