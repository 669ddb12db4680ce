"""Times a function, plain and fused, and reports which lines cost most and who ran them."""

import inspect
import linecache
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from opskit.capture.advice import FUSED, PYTHON, Verdict, remedy_for
from opskit.capture.capture import Capture
from opskit.capture.function import Fused, leaves
from opskit.capture.isolation import Isolation
from opskit.capture.observer import Break, Observer
from opskit.capture.profiler import Profiler
from opskit.capture.rewriting import rewrite
from opskit.compositions.registry import Composition
from opskit.containers import container_base, library_of
from opskit.frontend.arguments import Args, Keywords
from opskit.frontend.explain import Explanation, explain_call
from opskit.runtime import progress
from opskit.schedule.program import Kernel
from opskit.trace.operands import ARRAYS

MAX_LINES, MAX_BREAKS, MIN_SHARE, WIDTH = 8, 3, 0.01, 100  # of a report, which so fits 40 lines
MAX_RUNS, MAX_SECONDS = 5, 0.002  # of a call that is too short to time once


class Cost(NamedTuple):
    """What one runner did for a source line, and its share of the fused call's time."""

    file: str
    line: int
    share: float
    runner: str
    reason: str
    remedy: str


@dataclass(frozen=True, repr=False)
class FusedExplanation(Explanation):
    """`kernels` and `breaks` are in the order of their running. `source` is that of all kernels."""

    events: tuple[Explanation | Break, ...] = ()
    share: float = 0  # of the fused call's time, which went to fused kernels
    lines: tuple[Cost, ...] = ()  # the costliest first
    plain_time: float | None = None  # in seconds, as are the others
    fused_time: float | None = None
    first_time: float = 0
    compile_time: float = 0

    @property
    def kernels(self) -> list[Explanation]:
        return [event for event in self.events if isinstance(event, Explanation)]

    @property
    def breaks(self) -> list[Break]:
        return [event for event in self.events if isinstance(event, Break)]

    def __contains__(self, text: str) -> bool:
        return text in repr(self) or text in self.source

    def __repr__(self) -> str:
        report = [f"engine: {self.engine} ({self.reason})"]
        if (fused := self.fused_time) is None:
            loops = [*dict.fromkeys(f"kernel: {x.loop} ({x.reason})" for x in self.kernels)]
            return "\n".join(report + loops[:MAX_LINES])
        times = f"fused: {_duration(fused)} on the host, which may not wait for the GPU"
        if (plain := self.plain_time) is not None:
            times = f"plain: {_duration(plain)}, fused: {_duration(fused)}"
            times += (
                f" ({plain / fused:.2g}x)" if plain < 10 * fused else f" ({plain / fused:.0f}x)"
            )
        first, compiling = _duration(self.first_time), _duration(self.compile_time)
        report += [f"{times}; {self.share:.0%} of that is in fused kernels"]
        report += [f"compiling: {compiling} of a first call of {first}", ""]
        shown = [x for x in self.lines[:MAX_LINES] if x.share >= MIN_SHARE]
        for x in shown:
            report.append(f"{x.share:4.0%} {_duration(x.share * fused):>8}  {_source(x)}"[:WIDTH])
            report.append(f"{'':15}{x.runner}: {x.reason}")
            report += [f"{'':15}remedy: {x.remedy}"] if x.remedy else []
        # A graph break may take no time itself, and still cost a pass over memory.
        told = {Break(x.reason, x.file, x.line) for x in shown}
        breaks = Counter(x for x in self.breaks if x not in told)
        for each, count in breaks.most_common(MAX_BREAKS):
            report.append(f"graph break, {_count(count, 'time')}: {_source(each)}"[:WIDTH])
            report.append(f"{'':15}{each.cause}")
            if remedy := remedy_for(each.cause):
                report.append(f"{'':15}remedy: {remedy}")
        if len(breaks) > MAX_BREAKS:
            report.append(f"and {_count(len(breaks) - MAX_BREAKS, 'other')}, in .breaks")
        return "\n".join(line.partition("\n")[0] for line in report)


def _source(x: Cost | Break) -> str:
    return f"{os.path.basename(x.file)}:{x.line}  {linecache.getline(x.file, x.line).strip()}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _duration(seconds: float) -> str:
    for unit, name in ((1e-6, "µs"), (1e-3, "ms")):
        if 0 < seconds < 999 * unit:
            return f"{seconds / unit:.3g} {name}"
    return f"{seconds:.3g} s"


def _costs(profiler: Profiler) -> tuple[Cost, ...]:
    """One for each line and runner, with the reason that accounts for most of it."""
    groups = defaultdict[tuple[str, int, str], dict[Verdict, float]](dict)
    for (place, verdict), seconds in profiler.seconds.items():
        groups[*place, verdict.runner][verdict] = seconds
    total = sum(profiler.seconds.values()) or 1
    costs = (
        Cost(file, line, sum(parts.values()) / total, *max(parts, key=parts.__getitem__))
        for (file, line, _), parts in groups.items()
    )
    return tuple(sorted(costs, key=lambda x: -x.share))


def _key(kernel: Kernel) -> object:
    """A loop's rounds launch the same kernel, which is explained once."""
    return id(kernel.plan), *kernel.steps.items()


def _summary(observer: Observer, why_not: str) -> FusedExplanation:
    kernels = [x for x in observer.events if not isinstance(x, Break)]
    explained = {key: x.explain() for key, x in {_key(x): x for x in kernels}.items()}
    events = tuple(x if isinstance(x, Break) else explained[_key(x)] for x in observer.events)
    breaks = [x for x in events if isinstance(x, Break)]
    if not kernels:
        why = breaks[0].cause if breaks else why_not
        return FusedExplanation("numpy", f"nothing was fused: {why}", events=events)
    reason = f"{_count(len(kernels), 'kernel')}, {_count(len(breaks), 'graph break')}"
    engine = explained[_key(max(kernels, key=lambda x: x.size))].engine
    source = "\n".join(dict.fromkeys(x.source for x in explained.values()))
    return FusedExplanation(engine, reason, source=source, events=events)


def _named(function: Any, args: Args, keywords: Keywords) -> list[tuple[str, Any]]:
    names: list[str] = []
    with suppress(TypeError, ValueError):  # it has no signature
        parameters = inspect.signature(function).parameters.values()
        names = [x.name for x in parameters if x.kind < x.VAR_POSITIONAL]
    names += [f"argument {number + 1}" for number in range(len(names), len(args))]
    return [*zip(names, args, strict=False), *keywords.items()]


def _for_subclass(args: Args, keywords: Keywords) -> Explanation | None:
    """Such a call is not run, because a subclass's copy may be of another type."""
    for kind in filter(container_base, map(type, leaves((*args, *keywords.values())))):
        why = f"{kind.__name__} is a subclass, so its library runs the call"
        return FusedExplanation("numpy", why)
    return None


@explain_call.register(Composition)
def _explain_statistic(function: Composition, /, *args: Any, **keywords: Any) -> Explanation:
    for library in filter(None, map(library_of, (*args, *keywords.values()))):
        return FusedExplanation("numpy", f"NumPy's function hands the call to {library}")
    if (found := _for_subclass(args, keywords)) is not None:
        return found
    observer = Observer(rewrite)
    observer.min_size = function.min_size(args, keywords)
    read = int(any(type(x) in ARRAYS for x in args[:1]))  # which it never writes
    with Isolation(_named(function, args, keywords)[read:], "").copies() as values:
        given = (*args[:read], *values)
        function.run(
            observer, given[: len(args)], dict(zip(keywords, given[len(args) :], strict=True))
        )
    summary = _summary(observer, str(observer.declined or "the array is too small to gain"))
    return replace(summary, share=float(bool(summary.kernels)))


@explain_call.register(Fused)
@explain_call.register(FunctionType)
@explain_call.register(partial)
def _explain_function(function: Any, /, *args: Any, **keywords: Any) -> Explanation:
    if type(function) is MethodType:
        function, args = function.__func__, (function.__self__, *args)
    if (found := _for_subclass(args, keywords)) is not None:
        return found
    fused = function if isinstance(function, Fused) else Fused(function)
    inner = fused.__wrapped__
    name = "self" if type(inner) is MethodType else "the function"
    isolation = Isolation([(name, inner), *_named(inner, args, keywords)], fused.package)

    def timed(make: Callable[[], Capture] | None) -> float:
        with isolation.copies() as (plain, *values):
            given = tuple(values[: len(args)])
            named = dict(zip(keywords, values[len(args) :], strict=True))
            twin = fused if plain is inner else Fused(plain)
            start = perf_counter()
            _ = twin.run(make(), given, named) if make else plain(*given, **named)
            return perf_counter() - start

    def best(make: Callable[[], Capture] | None) -> float:
        times = [timed(make)]
        while len(times) < MAX_RUNS and sum(times) < MAX_SECONDS:
            times.append(timed(make))
        return min(times)

    ordinary, profiler = partial(Capture, rewrite, fused.package), Profiler(rewrite, fused.package)
    compiled_before = progress.seconds_compiling()
    first_time = timed(ordinary)
    compile_time = progress.seconds_compiling() - compiled_before
    timed(lambda: profiler)
    lines = _costs(profiler)
    why_not = next((x.reason for x in lines if x.reason != PYTHON.reason), "it has no arrays")
    if type(inner) is FunctionType and not rewrite(inner.__code__):
        why_not = "it is a generator or a coroutine, or has bytecode that opskit does not know"
    in_kernels = sum(x for (_, how), x in profiler.seconds.items() if how is FUSED)
    # The first plain call may have to warm up too, as when it calls an operator by itself.
    plain_time = None if profiler.on_device else min(timed(None), best(None))
    return replace(
        _summary(profiler, why_not),
        share=in_kernels / (sum(profiler.seconds.values()) or 1),
        lines=lines,
        fused_time=best(ordinary),
        plain_time=plain_time,
        first_time=first_time,
        compile_time=compile_time,
    )
