"""Says how much of a fused call is fused, into which kernels, and where its graph breaks are."""

import copy
from collections import Counter
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.producers import is_on_device
from opskit.capture.function import Fused, leaves
from opskit.capture.observer import Break, Observer
from opskit.capture.rewriting import rewrite
from opskit.compositions.registry import Composition
from opskit.containers import adapter_for, container_base, library_of
from opskit.frontend import functions
from opskit.frontend.explain import Explanation, explain_call
from opskit.frontend.policy import SMALLEST_GAIN as SMALLEST_TRACED
from opskit.runtime.options import current
from opskit.trace.operands import ARRAYS


@dataclass(frozen=True, repr=False)
class FusedExplanation(Explanation):
    """`kernels` and `breaks` are in the order of their running. `source` is that of all kernels."""

    events: tuple[Explanation | Break, ...] = ()
    share: float = 0  # of the elements that operations on large arrays went through

    @property
    def kernels(self) -> list[Explanation]:
        return [event for event in self.events if isinstance(event, Explanation)]

    @property
    def breaks(self) -> list[Break]:
        return [event for event in self.events if isinstance(event, Break)]

    def __repr__(self) -> str:
        lines = [f"engine: {self.engine} ({self.reason})", f"fused: {self.share:.0%} of the work"]
        for each, count in Counter(self.breaks).most_common():
            lines.append(f"graph break, {_count(count, 'time')}: {each}")
        first = {kernel.source: kernel for kernel in reversed(self.kernels)}
        counts = Counter(kernel.source for kernel in self.kernels)
        for number, (source, count) in enumerate(counts.items(), 1):
            kernel = first[source]
            lines.append(
                f"kernel {number}, {_count(count, 'time')}: {kernel.loop} ({kernel.reason})"
            )
        lines += [
            f"\nsource of kernel {number}:\n{source}" for number, source in enumerate(counts, 1)
        ]
        return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _copied(x: Any, copies: dict[int, Any]) -> Any:
    """An argument that the function may write into, through tuples."""
    if type(x) is tuple or (isinstance(x, tuple) and hasattr(x, "_make")):
        return getattr(x, "_make", tuple)(_copied(item, copies) for item in x)
    if id(x) not in copies:
        if type(x) in ARRAYS:
            copies[id(x)] = x.copy("K") if x.flags.writeable else x
        elif adapter := adapter_for([x]):
            copies[id(x)] = adapter.bare(x) if library_of(x) == "dask" else x.copy()
        elif is_on_device(x):
            copies[id(x)] = functions.astype(x, DeviceArray(x).dtype)
        elif isinstance(x, np.ndarray):
            copies[id(x)] = copy.deepcopy(x)
    return copies.get(id(x), x)


def _why_nothing_fused(fused: Any, observer: Observer) -> str:
    function = getattr(fused, "__wrapped__", None)
    if type(function) is FunctionType and not rewrite(function.__code__):
        return "it is a generator or a coroutine, or has bytecode that opskit does not know"
    breaks = [event.cause for event in observer.events if isinstance(event, Break)]
    nothing = f"it has no elementwise step on {SMALLEST_TRACED:,} elements or more"
    return breaks[0] if breaks else observer.why_not or nothing


@explain_call.register(Composition)
@explain_call.register(Fused)
def explain_fused(fused: Fused[Any, Any], /, *args: Any, **keywords: Any) -> Explanation:
    # It is not run, because a subclass's `copy` may return another type.
    for kind in filter(container_base, map(type, leaves((*args, *keywords.values())))):
        return FusedExplanation(
            "numpy", f"{kind.__name__} is a subclass, so its library runs the call"
        )
    copies, observer = dict[int, Any](), Observer(rewrite, getattr(fused, "package", ""))
    keywords = {name: _copied(x, copies) for name, x in keywords.items()}
    # A statistic only reads its array, whose strides may decide who runs it.
    read = int(isinstance(fused, Composition) and any(type(x) in ARRAYS for x in args[:1]))
    if isinstance(fused, Composition):
        observer.min_size = fused._min_size
    fused.run(observer, args[:read] + _copied(args[read:], copies), keywords)
    kernels = [x for x in observer.events if not isinstance(x, Break)]
    explained = {at: x.explain() for at, x in {id(x.launch): x for x in kernels}.items()}
    events = tuple(x if isinstance(x, Break) else explained[id(x.launch)] for x in observer.events)
    reason = (
        f"{_count(len(kernels), 'kernel')}, {_count(len(events) - len(kernels), 'graph break')}"
    )
    if not kernels:
        reason = f"nothing was fused: {_why_nothing_fused(fused, observer)}"
        return FusedExplanation("numpy", reason, events=events)
    chief = max(kernels, key=lambda x: x.size)
    engine, largest = explained[id(chief.launch)].engine, chief.size
    if engine != "cuda" and current.get().engine == "auto" and largest < SMALLEST_TRACED:
        engine, reason = "numpy", f"too few elements to gain; larger arrays would take {reason}"
    share = observer.fused_elements / (observer.fused_elements + observer.unfused_elements)
    source = "\n".join(dict.fromkeys(x.source for x in explained.values()))
    return FusedExplanation(engine, reason, source=source, events=events, share=share)
