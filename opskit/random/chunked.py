"""A draw as a Dask array. Each chunk computes its own part of the one stream."""

import itertools
import math

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from opskit.containers.dask_objects import Task
from opskit.random.fill import fill
from opskit.random.recipes import Recipe
from opskit.random.sampling import Choice, Population
from opskit.runtime.options import current

Chunks = tuple[tuple[int, ...], ...]  # the extents along each axis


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
    *blocks: np.ndarray, recipe: Recipe, stream: tuple[int, int], shape: tuple[int, ...]
) -> np.ndarray:
    """`blocks` are the chunk's start and extent along each axis, and then its array bounds."""
    spans, parameters = [block.item() for block in blocks[: len(shape)]], blocks[len(shape) :]
    corner, extents = [start for start, _ in spans], tuple(extent for _, extent in spans)
    out = np.empty(extents, recipe.dtype)
    recipe = recipe._replace(parameters=parameters or recipe.parameters)
    fill(out, recipe, stream, _offsets(corner, extents, shape))
    return out


def _spans(extents: tuple[int, ...]) -> da.Array:
    """A block of one element for each chunk along an axis."""
    starts = itertools.accumulate(extents, initial=0)
    return da.from_array(np.array(list(zip(starts, extents, strict=False)), "q,q"), 1)


def _split(values: np.ndarray, chunks: Chunks) -> da.Array:
    """Bounds in the draw's chunks, with one block along each axis that they are broadcast over."""
    values = values.reshape((1,) * (len(chunks) - values.ndim) + values.shape)
    own = [(1,) if n == 1 else axis for n, axis in zip(values.shape, chunks, strict=True)]
    return da.from_array(values, tuple(own))


def draw_lazily(
    recipe: Recipe, shape: tuple[int, ...], requested: object, stream: tuple[int, int]
) -> da.Array:
    """It uses only `blockwise` and `from_array`, which Dask also has with query planning."""
    chunks: Chunks = normalize_chunks(requested, shape, dtype=recipe.dtype)
    if any(extent < 0 for axis in chunks for extent in axis):
        raise ValueError(f"chunks must not be negative: {chunks}")
    axes = tuple(range(len(shape)))
    operands = [(_spans(chunks[axis]), axes[axis : axis + 1]) for axis in axes]
    if any(x.ndim for x in recipe.parameters):  # each task then carries only its own bounds
        operands += [(_split(x, chunks), axes) for x in recipe.parameters]
        recipe = recipe._replace(parameters=())
    return da.blockwise(
        Task(_draw_chunk, {"recipe": recipe, "stream": stream, "shape": shape}, current.get()),
        axes,
        *itertools.chain(*operands),
        adjust_chunks=dict(enumerate(chunks)),
        align_arrays=False,
        meta=np.empty((0,) * len(shape), recipe.dtype),
        token="opskit_random",
    )


def _pick_chunk(numbers: np.ndarray, population: Population) -> np.ndarray:
    return population.pick(np.array(numbers, order="C"))


def choose_lazily(choice: Choice, requested: object, stream: tuple[int, int]) -> da.Array:
    """The chunks are those of the sample's own axes. Without replacement it is drawn at once."""
    population = choice.population
    if choice.recipe:
        numbers = draw_lazily(choice.recipe, choice.shape, requested, stream)
    else:
        numbers = da.from_array(choice.numbers(stream), requested)
    if population.items is not None:  # the caller may change them before the tasks run
        population = population._replace(items=population.items.copy())
    before, after = population.other_axes
    extents = dict(enumerate(before + choice.shape + after))
    own = tuple(extents)[len(before) : len(before) + numbers.ndim]
    return da.blockwise(
        Task(_pick_chunk, {"population": population}, current.get()),
        tuple(extents),
        numbers,
        own,
        new_axes={axis: extent for axis, extent in extents.items() if axis not in own},
        meta=np.empty((0,) * len(extents), population.dtype),
        token="opskit_choice",
    )
