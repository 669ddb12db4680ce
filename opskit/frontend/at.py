"""`ufunc.at` of sums and extrema, with arrays of integers for the leading axes."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cpu import scatter
from opskit.backends.cpu.routine import Routine
from opskit.backends.streams import Stream, in_blocks, whole
from opskit.frontend import methods
from opskit.frontend.arguments import REFUSALS, Args, Fallback, Keywords, refuse_overrides
from opskit.frontend.call_graph import Input, call_graph
from opskit.frontend.jobs import Job, host_array, host_operand, require_size
from opskit.frontend.reports import report
from opskit.ir.graph import Graph
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.layouts import broadcast_shape
from opskit.runtime.options import Options, current

if TYPE_CHECKING:
    from opskit.frontend.operators import Operator

OPERATORS = (np.add, np.subtract, np.maximum, np.minimum, np.fmax, np.fmin)
COST = 0.7  # ns for an element
MIN_SIZE, MIN_SIMPLE_SIZE = 2**13, 2**19


def step_of(ufunc: np.ufunc, table: np.dtype, values: np.dtype) -> Graph:
    loop, inputs = ufunc.resolve_dtypes((table, values, None)), (table, values)
    arrays = tuple(Input(dtype, False) for dtype in inputs)
    return call_graph(ufunc.__name__, loop, arrays, (table,), False, watches_underflow())


def _is_within(index: np.ndarray, extent: int) -> bool:
    """Read as unsigned, a negative index is huge. So one pass settles the usual case."""
    top = int(index.view(f"u{index.itemsize}").max())
    is_usual = top < min(extent, 2 ** (8 * index.itemsize - 1))
    return is_usual or -extent <= int(index.min()) <= int(index.max()) < extent


def _flat(x: np.ndarray | Stream) -> np.ndarray | Stream:
    """Something to cut into blocks. It copies nothing."""
    return x if isinstance(x, np.ndarray) and x.ndim else x.reshape(-1)


def _is_simple(table: np.ndarray, values: np.ndarray | Stream) -> bool:
    """NumPy has a quick loop for this case, whose warnings have the ufunc's own name."""
    return table.ndim == 1 and values.ndim <= 1 and table.dtype == values.dtype


def _require_gain(ufunc: np.ufunc, options: Options, size: int, is_simple: bool) -> None:
    if is_simple and ufunc in (np.add, np.subtract) and options.engine == "auto":
        raise Fallback("the sums must go in order, and NumPy's loop for a vector is as fast")
    require_size(size, MIN_SIMPLE_SIZE if is_simple else MIN_SIZE)


def _planned(ufunc: Any, options: Options, a: Any, key: Any, b: Any, /) -> Job:
    if type(a) is type(key) is type(b) is np.ndarray:  # the quickest way out for a small call
        _require_gain(ufunc, options, key.size * math.prod(a.shape[1:]), _is_simple(a, b))
    refuse_overrides(a, key, b)
    if not (isinstance(a, np.ndarray) and a.dtype.isnative and a.flags.writeable):
        raise Fallback("the first argument is no writeable array in native byte order")
    table = host_array(a, "iufc")
    given = host_operand(b, "biufc" if table.dtype.kind == "c" else "biuf")
    indices = [host_operand(x, "iu") for x in (key if isinstance(key, tuple) else (key,))]
    if not 0 < len(indices) <= table.ndim:
        raise IndexError("there are too many indices, or none")
    outer, row = broadcast_shape(*(x.shape for x in indices)), table.shape[len(indices) :]
    size, is_simple = math.prod(outer + row), _is_simple(table, given)
    if Stream not in map(type, (given, *indices)):
        _require_gain(ufunc, options, size, is_simple)
    rows = np.reshape(table, (1, *table.shape[: len(indices)], -1), copy=False)
    kind, columns = indices[0].dtype, rows.shape[-1]
    kind = kind if all(x.dtype == kind for x in indices) else np.dtype(np.intp)
    if broadcast_shape(given.shape, outer + row) != outer + row:
        raise ValueError("the values do not fit the indices")
    step = step_of(ufunc, table.dtype, given.dtype)
    source = scatter.source_of(step, scatter.offset_of_index, kind, len(indices), columns, True)
    routine = Routine(source, size, COST, options, max_threads=1)

    def spread(x: np.ndarray | Stream, shape: tuple[int, ...]) -> np.ndarray | Stream:
        if type(x) is Stream and x.size == math.prod(shape):
            return x
        array = whole(x)
        return np.broadcast_to(array.copy() if np.may_share_memory(array, table) else array, shape)

    def run() -> Any:
        for index, extent in zip(indices, table.shape, strict=False):
            if not all(_is_within(x, extent) for (x,) in in_blocks(_flat(index))):
                return NotImplemented
        flat, flags = [spread(x, outer).reshape(-1) for x in indices], 0
        for *keys, values in in_blocks(*flat, spread(given, outer + row).reshape(-1, columns)):
            keys = [x.astype(kind, copy=False) for x in keys]
            finder = scatter.index_arguments(keys, table)
            flags |= scatter.scatter(routine, rows, values, len(values), finder)
        if flags:
            report(ufunc.__name__ if is_simple else "at", flags, "numpy")
        return None

    return Job(routine, f"{ufunc.__name__}.at {table.dtype}", run)


def plan_at(operator: "Operator", args: Args, keywords: Keywords, options: Options) -> Job:
    """Raises Fallback if no kernel is to run."""
    if operator._reference not in OPERATORS:
        raise Fallback("at has kernels only for sums and extrema")
    try:
        return _planned(operator._reference, options, *args, **keywords)
    except (IndexError, *REFUSALS) as why:
        raise Fallback(f"the call is left to NumPy: {why}") from why


def at(operator: "Operator", args: Args, keywords: Keywords) -> Any:
    try:
        job = plan_at(operator, args, keywords, current.get())
    except Fallback:
        job = None
    if job and job() is None:
        return None
    return methods.in_order(operator, "at", (*map(whole, args),), keywords)
