"""Says into which kernels a fused call falls, and where its graph breaks are."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.containers import adapter_for, library_of
from opskit.frontend import functions
from opskit.frontend.explain import Explanation, explain_call
from opskit.frontend.policy import SMALLEST_GAIN
from opskit.fusion.boundary import replace_arrays
from opskit.fusion.breaks import Break, Observer
from opskit.fusion.call_sites import CallSite
from opskit.fusion.function import Fused
from opskit.fusion.subclasses import why_untraced
from opskit.runtime.options import current


@dataclass(frozen=True, repr=False)
class FusedExplanation(Explanation):
    """`kernels` and `breaks` are in the order of their running. `source` is that of all kernels."""

    events: tuple[Explanation | Break, ...] = ()

    @property
    def kernels(self) -> list[Explanation]:
        return [event for event in self.events if isinstance(event, Explanation)]

    @property
    def breaks(self) -> list[Break]:
        return [event for event in self.events if isinstance(event, Break)]

    def __repr__(self) -> str:
        lines, numbers = [f"engine: {self.engine} ({self.reason})"], dict[str, int]()
        for event in self.events:
            if isinstance(event, Break):
                lines.append(f"graph break: {event}")
            else:
                number = numbers.setdefault(event.source, len(numbers) + 1)
                lines.append(f"kernel {number}: {event.loop} ({event.reason})")
        lines += [f"\nsource of kernel {number}:\n{source}" for source, number in numbers.items()]
        return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _writable_copy(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return functions.astype(array, DeviceArray(array).dtype)
    return array.copy("K") if array.flags.writeable else array


@explain_call.register(Fused)
def explain_fused(fused: Fused[Any, Any], /, *args: Any, **keywords: Any) -> Explanation:
    # It is not run, because a subclass's `copy` may return another type.
    if cause := why_untraced(fused.__wrapped__, (*args, *keywords.values())):
        here = CallSite.here()
        return FusedExplanation("numpy", cause, events=(Break(cause, here.file, here.line),))
    copies: dict[int, Any] = {}

    def copy(array: Any) -> Any:
        if id(array) not in copies:
            copies[id(array)] = _writable_copy(array)
        return copies[id(array)]

    def copy_container(x: Any) -> Any:
        if adapter := adapter_for([x]):
            return adapter.bare(x) if library_of(x) == "dask" else x.copy()
        return x

    args = tuple(map(copy_container, args))
    keywords = {name: copy_container(x) for name, x in keywords.items()}
    observer = Observer()
    fused.run(*replace_arrays(args, keywords, copy), observer)
    events = tuple(x if isinstance(x, Break) else x.explain() for x in observer.events)
    kernels = [event for event in events if isinstance(event, Explanation)]
    breaks = len(events) - len(kernels)
    reason = f"{_count(len(kernels), 'kernel')}, {_count(breaks, 'graph break')}"
    engine = kernels[-1].engine if kernels else "numpy"
    sizes = [x.plan.size for x in observer.events if not isinstance(x, Break)]
    if (
        engine in ("serial", "parallel")
        and current.get().engine == "auto"
        and max(sizes) < SMALLEST_GAIN
    ):
        engine, reason = "numpy", f"too few elements to gain; larger arrays would take {reason}"
    source = "\n".join(dict.fromkeys(kernel.source for kernel in kernels))
    return FusedExplanation(engine, reason, source=source, events=events)
