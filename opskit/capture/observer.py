"""A capture that notes its kernels and graph breaks: the places where fusion stops."""

import linecache
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from types import BuiltinFunctionType
from typing import Any
from weakref import WeakValueDictionary

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.producers import is_on_device
from opskit.capture.capture import Capture, Method, Rewrite
from opskit.capture.containers import is_container
from opskit.containers import library_of
from opskit.frontend.arguments import Args
from opskit.schedule.program import Errors, Kernel, Memory
from opskit.trace.operands import ARRAYS, MAX_DEPTH, MAX_ITEMS, is_pending
from opskit.trace.plans import Plan, Selected
from opskit.trace.recorder import Recorder
from opskit.trace.settings import Line
from opskit.trace.symbols import NEEDS_REDUCTION
from opskit.trace.table import Rule
from opskit.trace.tree import ROOT, Site, Tracer

_PYTHONS_OWN = ("builtins", "_operator", "_functools")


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


def operands_in(operands: Iterable[Any], depth: int = MAX_DEPTH) -> Iterator[Any]:
    for x in operands:
        if depth and type(x) in (list, tuple):
            yield from operands_in(x[:MAX_ITEMS], depth - 1)
        else:
            x = x.owner if type(x) is Method else x
            yield x.value if type(x) is Tracer and x.value is not None else x


def owner_of(x: Any) -> Any:
    """The array of which `x` is a view, or else `x`."""
    while type(x) in ARRAYS and type(x.base) in ARRAYS:
        x = x.base
    return x.original if type(x) is DeviceArray else x


def _is_array(x: object) -> bool:
    return type(x) in (*ARRAYS, DeviceArray) or is_container(x) or is_on_device(x)


def _with_names(kernel: Kernel, plan: Plan) -> Kernel:
    """A call such as `np.roll` is several copies, which the user knows by the call's name."""
    steps, starts = dict[int, str](), [call.start for call in plan.calls]
    for number, group in groupby(sorted(kernel.steps), partial(bisect_right, starts)):
        own = {at: kernel.steps[at] for at in group}
        is_copying = len(own) > 1 and set(own.values()) == {"astype"}
        steps |= {min(own): plan.calls[number - 1].rule.name} if is_copying else own
    return kernel._replace(steps=steps)


class Observer(Capture):
    is_watched = True

    def __init__(self, rewrite: Rewrite, package: str = "") -> None:
        super().__init__(rewrite, package)
        self.events: list[Kernel | Break] = []
        self._pause: tuple[Break, bool] | None = None

    def nested(self) -> Recorder:
        inner = Observer(self.rewrite)
        inner.events, inner.min_size = self.events, self.min_size
        return inner

    def calls_library(self, function: Any) -> bool:
        """Installed packages and compiled modules read arrays. Other code may only keep them."""
        name = str(getattr(function, "__module__", None) or type(function).__module__)
        if type(function) is BuiltinFunctionType and name not in _PYTHONS_OWN:
            return True
        return "-packages" in (getattr(sys.modules.get(name), "__file__", None) or "")

    def _matters(self, operands: Iterable[Any]) -> bool:
        """Whether a graph break on these is an error, if any is."""
        return True

    def step(self, site: Site, rule: Rule, args: Args, names: tuple[str, ...] = ()) -> Any:
        activity, self.declined = self.activity, None
        result = super().step(site, rule, args, names)
        if self._pause and self.activity > activity and self.state is not ROOT:
            pause, self._pause = self._pause, None
            self.on_break(*pause)
        return result

    def retry(self, site: Site, rule: Rule, args: Args, names: tuple[str, ...]) -> Any:
        """Once an array exists, reading one element is no step, and so would pass unnoticed."""
        if "one element" in (cause := str(self.declined)):
            self._pause = Break(cause, *Line.here()[:2]), self._matters(args)
        return super().retry(site, rule, args, names)

    def interrupt(self, cause: str, operands: Sequence[object] = ()) -> Any:
        was_pending, matters = self.state is not ROOT, self._matters(operands)
        decides = "bool()" in cause and any(map(is_pending, operands))
        result = super().interrupt(cause, operands)
        large = [x for x in operands_in(operands) if self._is_large(x)]
        file, line, *_ = Line.here()
        if large:
            self.on_break(Break(cause, file, line), self._matters(large))
        elif was_pending and not (self._pause and (self._pause[1] or not decides)):
            # It is a graph break only if it does not close the function.
            event = Break(NEEDS_REDUCTION if decides else cause, file, line)
            self._pause = event, decides and matters
        return result

    def _is_large(self, x: Any) -> bool:
        if type(x) in ARRAYS:
            return bool(
                x.ndim and x.size >= min(self.min_size, getattr(self, "setting", self).min_size)
            )
        return is_container(x) or (self.on_device and _is_array(x) and bool(x.shape))

    def on_break(self, event: Break, matters: bool) -> None:
        self.events.append(event)

    def _complete(self, plan: Plan, memory: Memory) -> Errors | None:
        at, errors = len(self.events), super()._complete(plan, memory)
        if errors is not None and plan.program:
            self.events[at:at] = [_with_names(x, plan) for x in plan.program.kernels(memory)]
        return errors


class Strict(Observer):
    """Refuses a graph break in derived arrays: the function's arguments, and what they give."""

    error: FusionError | None = None

    def __init__(self, rewrite: Rewrite, package: str, arguments: Iterable[Any]) -> None:
        super().__init__(rewrite, package)
        self._derived: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._derived_tracers: set[int] = set()
        arrays = list(filter(_is_array, arguments))
        sizes = [x.size for x in arrays if type(x) in ARRAYS or library_of(x) == "pandas"]
        if arrays and max(sizes, default=0) < self.min_size:
            self.min_size = 1  # so as to meet a large call's graph breaks
        self._mark(arrays)

    def _mark(self, values: Iterable[Any]) -> None:
        for x in operands_in(values):
            if is_pending(x):
                self._derived_tracers.add(id(x))
            elif _is_array(x):
                self._derived[id(owner_of(x))] = owner_of(x)

    def _matters(self, operands: Iterable[Any]) -> bool:
        return any(
            id(x) in self._derived_tracers or id(owner_of(x)) in self._derived
            for x in operands_in(operands)
        )

    def step(self, site: Site, rule: Rule, args: Args, names: tuple[str, ...] = ()) -> Any:
        is_derived = self._matters(args)
        result = super().step(site, rule, args, names)
        if is_derived:
            self._mark([result, *(args[:1] if rule.inputs == 0 else ())])
        return result

    def _finish(self, selections: Sequence[Selected]) -> None:
        derived = [x for x in self.tracers if id(x) in self._derived_tracers]
        self._derived_tracers = set()
        super()._finish(selections)
        self._mark(x for x in derived if x.value is not None or x in self.tracers)

    def on_break(self, event: Break, matters: bool) -> None:
        self.events.clear()
        if matters and not self.error:
            self.error = FusionError(f"graph break: {event}")
            raise self.error
