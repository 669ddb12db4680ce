"""Calls that are never recorded, but of which more is known than of other code."""

import operator
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from opskit.frontend import quantiles
from opskit.frontend.arguments import Fallback, NoGain
from opskit.frontend.policy import SMALLEST_GAIN
from opskit.runtime.options import current
from opskit.trace.table import Function, rule

HAS_OWN_KERNEL = "the call has a kernel of its own"


def _declining(kind: type[Fallback], why: str) -> Function:
    def record(*_: object, **__: object) -> NoReturn:
        raise kind(why)

    return record


def only_reads(*callables: Function | str, inputs: int, kind: type[Fallback] = Fallback) -> None:
    """A small call of these need not wait for the pending steps."""
    for each in callables:
        rule(each, inputs=inputs)(
            _declining(kind, f"{getattr(each, '__name__', each)} is not fused")
        )


def _may_gain(operands: Sequence[object]) -> bool:
    is_chosen = current.get().engine != "auto"
    return any(type(x) is np.ndarray and (is_chosen or x.size >= SMALLEST_GAIN) for x in operands)


def has_own_kernel(
    own: Function, *callables: Function | str, inputs: int = -1, record: Function | None = None
) -> None:
    """opskit's function runs in their place, after the pending steps. That is no graph break."""
    facts = {"inputs": inputs, "own": own, "prefers_own": _may_gain}
    rule(own, *callables, **facts)(record or _declining(NoGain, HAS_OWN_KERNEL))


only_reads(np.eye, np.imag, "item", "view", inputs=2, kind=NoGain)
only_reads(np.broadcast_arrays, inputs=3, kind=NoGain)
only_reads(
    np.sort, np.argsort, np.searchsorted, np.nonzero, np.cross, "argsort", "tolist", inputs=3
)
only_reads("nonzero", "searchsorted", inputs=2)
only_reads(operator.imatmul, inputs=0)

for _name in ("median", "percentile", "quantile", "nanmedian", "nanpercentile", "nanquantile"):
    has_own_kernel(getattr(quantiles, _name), getattr(np, _name))
