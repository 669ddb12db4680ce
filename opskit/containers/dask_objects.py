"""Dask arrays. They stay lazy: each chunk is one call of an operator or a fused function."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from opskit.containers.common import model_chunk
from opskit.frontend.arguments import overrides
from opskit.runtime.options import Options, current

DEFERRABLE = da.Array


@dataclass(frozen=True)
class Task:
    """A function with the options under which it was called, wherever and whenever it runs."""

    function: Any
    keywords: dict[str, Any]
    options: Options

    def __call__(self, *chunks: Any) -> Any:
        # Dask already runs a task on every core.
        token = current.set(self.options._replace(threads=self.options.threads or 1))
        try:
            return self.function(*chunks, **self.keywords)
        finally:
            current.reset(token)


def is_plain(x: Any) -> bool:
    return isinstance(x, da.Array)


def shadow(x: Any) -> Any:
    return x


def bare(x: Any) -> Any:
    return model_chunk(x) if is_plain(x) else x


def lift(x: Any) -> Any:
    return da.from_array(x) if type(x) is np.ndarray and x.ndim else x


def errors(function: Any) -> dict[str, Any]:
    return {}  # those of the worker


def preview(function: Any, shadows: Sequence[Any], sources: Sequence[Any]) -> Any:
    return function(*shadows)


def _map_chunks(task: Task, operands: Sequence[Any], metas: Sequence[Any]) -> list[Any]:
    rank = max(map(np.ndim, operands))
    indexed: list[Any] = []
    for x in operands:
        if isinstance(x, da.Array) or np.ndim(x):
            indexed += da.asanyarray(x), tuple(range(rank - np.ndim(x), rank))
        else:
            indexed += x, None
    name = getattr(task.function, "__name__", "fused")
    chunks = da.blockwise(task, tuple(range(rank)), *indexed, meta=metas[0], token=f"opskit_{name}")
    if len(metas) == 1:
        return [chunks]
    return [chunks.map_blocks(operator.getitem, n, meta=meta) for n, meta in enumerate(metas)]


def evaluate(function: Any, leaves: Sequence[Any], shadows: Sequence[Any]) -> list[Any]:
    return _map_chunks(Task(function, {}, current.get()), leaves, [x._meta for x in shadows])


def call(op: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if any(overrides(x) and not isinstance(x, da.Array) for x in args):
        return NotImplemented
    args = [x if isinstance(x, da.Array) or np.isscalar(x) else np.asanyarray(x) for x in args]
    shapes = [np.shape(x) for x in args]
    rank = len(da.core.broadcast_shapes(*shapes))
    empty = [x if np.isscalar(x) else da.utils.meta_from_array(x, max(rank, 1)) for x in args]
    with np.errstate(all="ignore"):  # a scalar that overflows is for the tasks to report
        metas = Task(op, keywords, Options("auto", None, "numpy"))(*empty)
    metas = [da.utils.meta_from_array(x, rank) for x in (metas if op.nout > 1 else [metas])]
    results = _map_chunks(Task(op, keywords, current.get()), args, metas)
    return tuple(results) if op.nout > 1 else results[0]
