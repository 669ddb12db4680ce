"""Series and DataFrames.

For the ufuncs that have a Python operator, pandas runs its own: it ignores floating-point
errors, and an integer divided by zero makes the result float. So those are computed on the bare
arrays only where that gives pandas' answer.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np
import pandas as pd

from opskit.frontend import policy
from opskit.runtime.options import current

if TYPE_CHECKING:
    from opskit.frontend.operators import Operator

Labelled: TypeAlias = pd.Series | pd.DataFrame
TRACED = Labelled
_DIVISIONS = {"floor_divide", "remainder", "divmod", "floordiv", "mod"}
# Comparisons refuse other labels, and logic fills the gaps in its own way.
_JOINING = _DIVISIONS | {"add", "subtract", "multiply", "divide", "power"}
_SWAPPED = _JOINING | {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_SWAPPED |= {"negative", "positive", "absolute", "bitwise_and", "bitwise_or", "bitwise_xor"}


def is_plain(x: object) -> TypeGuard[Labelled]:
    """Whether `x` is one array of numbers. Nullable and Arrow dtypes are not."""
    if not isinstance(x, Labelled):
        return False
    dtypes = {x.dtype} if x.ndim == 1 else set(x.dtypes)
    return len(dtypes) == 1 and all(isinstance(d, np.dtype) and d.kind in "biufc" for d in dtypes)


def shadow(x: Any) -> Any:
    return x.iloc[:0] if isinstance(x, Labelled) else x[:0] if np.ndim(x) else x


def lift(x: object) -> object:
    return x


def errors(function: Callable[..., Any]) -> dict[str, object]:
    swapped = function.__name__ in _SWAPPED or hasattr(operator, function.__name__)
    return {"all": "ignore"} if swapped else dict(np.geterr())


def bare(x: object) -> Any:
    return x.to_numpy() if is_plain(x) else x


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if type(results) is tuple else (results,)


def _models(function: Callable[..., Any], shadows: Sequence[object]) -> tuple[Labelled, ...] | None:
    """Empty results, unless pandas promotes otherwise than NumPy, as it does NumPy's scalars."""
    models = _as_tuple(function(*shadows))
    try:
        with np.errstate(all="ignore"):  # a scalar that overflows is for pandas to report
            plain = _as_tuple(function(*map(bare, shadows)))
    except TypeError:
        return None
    same = all(is_plain(x) and bare(x).dtype == y.dtype for x, y in zip(models, plain, strict=True))
    return models if same else None


def preview(
    function: Callable[..., Any], shadows: Sequence[Any], sources: Sequence[Labelled]
) -> Labelled | None:
    first = sources[0]
    for x in sources:
        if x.ndim != first.ndim or not all(map(pd.Index.identical, x.axes, first.axes)):
            return None
    if function is np.clip:  # pandas takes a NaN bound for none
        return None
    divides = function.__name__ in _DIVISIONS
    integers = divides and np.result_type(*map(bare, shadows)).kind in "biu"
    if integers and (np.ndim(shadows[1]) or shadows[1] == 0):
        return None
    models = _models(function, shadows)
    return models and models[0]


def evaluate(
    function: Callable[..., Any], leaves: Sequence[object], shadows: Sequence[Labelled]
) -> list[Labelled]:
    results = function(*map(bare, leaves))
    index = next(x for x in leaves if isinstance(x, Labelled)).index
    labelled = []
    for values, model in zip(_as_tuple(results), shadows, strict=True):
        labels = {"name": model.name} if model.ndim == 1 else {"columns": model.columns}
        result = model._constructor(values, index=index, copy=False, **labels)
        labelled.append(result.__finalize__(model))
    return labelled


def _call_swapped(op: "Operator", args: Sequence[Any]) -> Any:
    labelled = [x for x in args if isinstance(x, Labelled)]
    if not labelled or not all(map(is_plain, labelled)) or labelled[0].ndim != labelled[-1].ndim:
        return NotImplemented
    if op.nout > 1 and labelled[0].ndim > 1:  # a DataFrame's remainder is x - (x // y) * y
        return NotImplemented
    shape, others = labelled[0].shape, [x for x in args if not isinstance(x, Labelled)]
    if not all(np.isscalar(x) or (type(x) is np.ndarray and x.shape == shape) for x in others):
        return NotImplemented
    if len(labelled) == 2 and not all(map(pd.Index.equals, args[0].axes, args[1].axes)):
        if op.__name__ not in _JOINING:
            return NotImplemented
        args = args[0].align(args[1], join="outer")
        if not all(map(is_plain, args)):  # a bool with gaps is an object
            return NotImplemented
    models = _models(op._reference, [shadow(x) for x in args])
    if models is None:
        return NotImplemented
    chosen = current.get()
    token = current.set(chosen._replace(zero_division="raise"))
    try:
        with np.errstate(all="ignore"):
            results = evaluate(op, args, models)
    except ZeroDivisionError:
        if chosen.zero_division == "raise":
            raise
        return NotImplemented
    finally:
        current.reset(token)
    return tuple(results) if op.nout > 1 else results[0]


def call(op: "Operator", args: Sequence[object], keywords: Mapping[str, object]) -> Any:
    first = next(x for x in args if isinstance(x, Labelled | pd.Index))
    if op._record.name not in _SWAPPED or keywords:
        return first.__array_ufunc__(op._unmistakable, "__call__", *args, **keywords)
    options = current.get()
    optional = options.engine == "auto" and options.zero_division == "numpy"
    if optional and first.size < policy.SMALLEST_GAIN and not op._own_bits:
        return NotImplemented
    return _call_swapped(op, args)
