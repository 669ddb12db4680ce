"""A capture that notes its kernels and graph breaks: the places where fusion stops."""

import linecache
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.producers import is_on_device
from opskit.capture.capture import Capture, Method, Rewrite
from opskit.capture.containers import is_container
from opskit.containers import library_of
from opskit.frontend.arguments import Args
from opskit.schedule.program import Errors, Kernel, Memory
from opskit.trace.operands import ARRAYS, MAX_ITEMS, is_pending
from opskit.trace.plans import Plan, Selected
from opskit.trace.recorder import Recorder
from opskit.trace.settings import Line
from opskit.trace.symbols import NEEDS_REDUCTION
from opskit.trace.table import Rule
from opskit.trace.tree import ROOT, Site, Tracer


class FusionError(RuntimeError):
    """A function that was fused with `strict=True` has a graph break."""

    __module__ = "opskit"


@dataclass(frozen=True)
class Break:
    cause: str
    file: str
    line: int

    @property
    def text(self) -> str:
        """The source line."""
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        place = f"{self.cause}, at {self.file}:{self.line}"
        return f"{place}: {self.text}" if self.text else place


def _leaves(operands: Iterable[Any]) -> Iterator[Any]:
    for x in operands:
        if type(x) in (list, tuple):
            yield from _leaves(x[:MAX_ITEMS])
        else:
            x = x.owner if type(x) is Method else x
            yield x.value if type(x) is Tracer and x.value is not None else x


def _owner(x: Any) -> Any:
    """The array of which `x` is a view, or else `x`."""
    while type(x) in ARRAYS and type(x.base) in ARRAYS:
        x = x.base
    return x.original if type(x) is DeviceArray else x


def _is_array(x: object) -> bool:
    return type(x) in (*ARRAYS, DeviceArray) or is_container(x) or is_on_device(x)


class Observer(Capture):
    """It also knows which arrays are derived: the function's arguments, and what they give."""

    is_watched = True

    def __init__(self, rewrite: Rewrite, package: str = "") -> None:
        super().__init__(rewrite, package)
        self.events: list[Kernel | Break] = []
        self.fused_elements = self.unfused_elements = 0
        self.why_not = ""  # the first reason why an operation was not even a candidate
        self._pause: tuple[Break, bool] | None = None
        self._derived: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._derived_tracers: set[int] = set()

    def watch(self, arguments: Iterable[Any]) -> None:
        """It is to see a large call's graph breaks, even in a small call."""
        arrays = list(filter(_is_array, arguments))
        sizes = [x.size for x in arrays if type(x) in ARRAYS or library_of(x) == "pandas"]
        if arrays and max(sizes, default=0) < self.min_size:
            self.min_size = 1
        self._mark(arrays)

    def nested(self) -> Recorder:
        inner = Observer(self.rewrite)
        inner.events, inner.min_size = self.events, self.min_size
        return inner

    def _mark(self, values: Iterable[Any]) -> None:
        for x in _leaves(values):
            if is_pending(x):
                self._derived_tracers.add(id(x))
            elif _is_array(x):
                self._derived[id(_owner(x))] = _owner(x)

    def _is_derived(self, operands: Iterable[Any]) -> bool:
        return any(
            id(x) in self._derived_tracers or id(_owner(x)) in self._derived
            for x in _leaves(operands)
        )

    def step(self, site: Site, rule: Rule, args: Args, names: tuple[str, ...] = ()) -> Any:
        is_derived, activity, self.declined = self._is_derived(args), self.activity, None
        result = super().step(site, rule, args, names)
        if is_derived:
            self._mark([result, *(args[:1] if rule.inputs == 0 else ())])
        self.why_not = self.why_not or str(self.declined or "")
        if self._pause and self.activity > activity and self.state is not ROOT:
            pause, self._pause = self._pause, None
            self.on_break(*pause)
        return result

    def interrupt(self, cause: str, operands: Sequence[object] = ()) -> Any:
        was_pending, is_derived = self.state is not ROOT, self._is_derived(operands)
        decides = "bool()" in cause and any(map(is_pending, operands))
        result = super().interrupt(cause, operands)
        self.why_not = self.why_not or cause
        large = [x for x in _leaves(operands) if self._is_large(x)]
        file, line, *_ = Line.here()
        if large:
            self.unfused_elements += max(x.size if type(x.size) is int else 0 for x in large)
            self.on_break(Break(cause, file, line), self._is_derived(large))
        elif was_pending and not (self._pause and (self._pause[1] or not decides)):
            # It is a graph break only if it does not close the function.
            self._pause = (
                Break(NEEDS_REDUCTION if decides else cause, file, line),
                decides and is_derived,
            )
        return result

    def _is_large(self, x: Any) -> bool:
        if type(x) in ARRAYS:
            return bool(
                x.ndim and x.size >= min(self.min_size, getattr(self, "setting", self).min_size)
            )
        return is_container(x) or (self.on_device and _is_array(x) and bool(x.shape))

    def on_break(self, event: Break, is_derived: bool) -> None:
        self.events.append(event)

    def _run_kernels(self, plan: Plan, sizes: object, memory: Memory) -> Errors | None:
        errors = super()._run_kernels(plan, sizes, memory)
        if errors is not None and plan.program:
            kernels = plan.program.kernels(sizes)
            self.events += kernels
            self.fused_elements += sum(x.size * max(1, len(x.steps)) for x in kernels)
        return errors

    def _finish(self, selections: Sequence[Selected]) -> None:
        derived = [x for x in self.tracers if id(x) in self._derived_tracers]
        self._derived_tracers = set()
        super()._finish(selections)
        self._mark(x for x in derived if x.value is not None or x in self.tracers)


class Strict(Observer):
    """Refuses a graph break in what is computed from the function's arguments."""

    error: FusionError | None = None

    def on_break(self, event: Break, is_derived: bool) -> None:
        self.events.clear()
        if is_derived and not self.error:
            self.error = FusionError(f"graph break: {event}")
            raise self.error
