"""`bincount`, `histogram` and `ufunc.at`, which end a trace and read pending arrays as streams."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from opskit.backends import streams
from opskit.frontend import at, histograms
from opskit.frontend.arguments import NoGain
from opskit.frontend.operators import Operator
from opskit.schedule.nodes import Input
from opskit.schedule.sizes import symbols_in
from opskit.trace.recording import recording
from opskit.trace.rules.operators import UFUNC_METHODS
from opskit.trace.rules.unfused import HAS_OWN_KERNEL, has_own_kernel
from opskit.trace.symbols import Array, Opaque, Selection

MIN_BLOCKS = 8  # of a stream; a shorter array stays in the cache anyway


def _arrays(operands: Iterable[object], kinds: str) -> list[Array]:
    """Of a call that a kernel may take. NumPy's own warnings for others could not wait."""
    items = [y for x in operands for y in (x if isinstance(x, tuple | list) else [x])]
    arrays = [x for x in symbols_in(items) if type(x) is Array]
    is_flat = len(arrays) == sum(type(x) is Array for x in items)
    if not is_flat or any(x.dtype.kind not in kinds for x in arrays):
        raise NoGain(HAS_OWN_KERNEL)
    return arrays


def _close(arrays: list[Array], results: int, table: Array | None = None) -> list[Opaque]:
    """Make the call the trace's last. It changes the `table`, if there is one."""
    script = recording()
    setting, facts, following = script.setting, script.facts, script.next
    # Reports must be able to wait, and a selection may be gathered only after the flush.
    can_wait = not (setting.raises or Selection in map(type, facts.symbols.values()))
    is_on_gpu = setting.options.engine == "cuda" or any(
        x.form.on_device for x in facts.nodes.values()
    )
    if facts.stores or is_on_gpu or not can_wait:
        raise NoGain(HAS_OWN_KERNEL)
    facts.streams = {
        x.position: script.read(x)
        for x in arrays
        if type(script.nodes[script.version(x)]) is not Input
        and x.size >= MIN_BLOCKS * streams.BLOCK
        and x.form.is_c_contiguous
    }
    if not facts.streams:
        raise NoGain(HAS_OWN_KERNEL)
    if table is not None and type(script.nodes[table.root.position]) is Input:
        following.targets, following.hazard_before_store = (table.root.position,), following.hazard
    following.is_closed, following.steps = True, following.steps + 1
    script.expect(raises=True)
    return [script.variable(Opaque(script.add(None))) for _ in range(results)]


def bincount(*args: object, **keywords: object) -> Opaque:
    return _close(_arrays([*args, *keywords.values()], "biuf"), 1)[0]


def histogram(*args: object, **keywords: object) -> tuple[Opaque, ...]:
    return tuple(_close(_arrays([*args, *keywords.values()], "iuf"), 2))


def scatter(own: Operator, table: Any, *operands: object) -> None:
    is_fit = type(table) is Array and table.dtype.kind in "iufc"
    if own._reference not in at.OPERATORS or not is_fit:
        raise NoGain(HAS_OWN_KERNEL)
    _close(_arrays(operands, "biuf" + table.dtype.kind), 1, table)


has_own_kernel(histograms.bincount, np.bincount, record=bincount)
has_own_kernel(histograms.histogram, np.histogram, record=histogram)
UFUNC_METHODS["at"] = scatter
