"""Dask arrays. They stay lazy: each chunk is one call of an operator or a fused function.

With `array.query-planning`, Dask's arrays refuse NumPy's functions, even `np.ndim`, and lack many
methods. So this module uses only their attributes, `blockwise` and `from_array`.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np

from opskit.containers.common import model_chunk
from opskit.frontend.arguments import overrides
from opskit.runtime.options import Options, current

if TYPE_CHECKING:
    from opskit.frontend.operators import Operator

TRACED = da.Array
# With query planning, Dask makes an array of a Python scalar, so that float32 + 1.0 is float64.
_HAS_WEAK_SCALARS = (da.from_array(np.ones(1, np.float32)) + 1.0).dtype == np.float32


@dataclass(frozen=True)
class Task:
    """A function with the options under which it was called, wherever and whenever it runs."""

    function: Callable[..., Any]
    keywords: Mapping[str, object]
    options: Options

    def __call__(self, *chunks: object) -> Any:
        # Dask already runs a task on every core.
        token = current.set(self.options._replace(threads=self.options.threads or 1))
        try:
            return self.function(*chunks, **self.keywords)
        finally:
            current.reset(token)


def is_plain(x: object) -> bool:
    return isinstance(x, da.Array)


def shadow(x: da.Array) -> da.Array:
    return x


def bare(x: object) -> object:
    return model_chunk(x) if is_plain(x) else lift(x) if np.isscalar(x) else x


def lift(x: object) -> object:
    if isinstance(x, int | float | complex) and not _HAS_WEAK_SCALARS:
        return np.asarray(x)[()]
    return da.from_array(x) if type(x) is np.ndarray and x.ndim else x


def errors(function: Callable[..., Any]) -> dict[str, object]:
    return {}  # those of the worker


def _shape(x: object) -> tuple[float, ...]:
    """An unknown extent is NaN."""
    return getattr(x, "shape", ())


def _map_chunks(
    task: Task, operands: Sequence[object], metas: Sequence[np.ndarray]
) -> list[da.Array]:
    rank = max(len(_shape(x)) for x in operands)
    indexed: list[object] = []
    for x in operands:
        if is_plain(x) or _shape(x):
            indexed += da.asanyarray(x), tuple(range(rank - len(_shape(x)), rank))
        else:
            indexed += x, None
    name = getattr(task.function, "__name__", "fused")
    chunks = da.blockwise(task, tuple(range(rank)), *indexed, meta=metas[0], token=f"opskit_{name}")
    if len(metas) == 1:
        return [chunks]
    return [chunks.map_blocks(operator.getitem, n, meta=meta) for n, meta in enumerate(metas)]


def _elementwise(
    function: Callable[..., Any], args: Sequence[object], keywords: Mapping[str, object]
) -> da.Array | tuple[da.Array, ...]:
    """A lazy call. Its dtypes are those of the same call on empty arrays."""
    rank = len(da.core.broadcast_shapes(*map(_shape, args)))
    empty = [x if np.isscalar(x) else da.utils.meta_from_array(x, max(rank, 1)) for x in args]
    with np.errstate(all="ignore"):  # a scalar that overflows is for the tasks to report
        models = Task(function, keywords, Options("auto", None, "numpy"))(*empty)
    is_tuple = type(models) is tuple
    metas = [da.utils.meta_from_array(x, rank) for x in (models if is_tuple else [models])]
    results = _map_chunks(Task(function, keywords, current.get()), args, metas)
    return tuple(results) if is_tuple else results[0]


def preview(
    function: Callable[..., Any], shadows: Sequence[object], sources: Sequence[da.Array]
) -> da.Array | None:
    try:
        return _elementwise(function, shadows, {})
    except (OverflowError, TypeError, ValueError):
        return None  # Dask words its own errors


def evaluate(
    function: Callable[..., Any], leaves: Sequence[da.Array], shadows: Sequence[da.Array]
) -> list[da.Array]:
    return _map_chunks(Task(function, {}, current.get()), leaves, [x._meta for x in shadows])


def call(op: "Operator", args: Sequence[object], keywords: Mapping[str, object]) -> Any:
    if any(overrides(x) and not is_plain(x) for x in args):
        return NotImplemented
    args = [lift(x) if is_plain(x) or np.isscalar(x) else np.asanyarray(x) for x in args]
    return _elementwise(op, args, keywords)
