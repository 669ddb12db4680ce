"""A capture that also times a call, by source line and by who did the work."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from opskit.capture import advice
from opskit.capture.advice import Verdict
from opskit.capture.capture import Rewrite
from opskit.capture.frames import is_rewritten
from opskit.capture.observer import Observer, operands_in
from opskit.frontend.arguments import Args
from opskit.runtime.error_state import PACKAGE
from opskit.trace.operands import is_pending
from opskit.trace.table import Rule
from opskit.trace.tree import ROOT, Site, State

Place = tuple[str, int]  # a file and a line


def _here() -> tuple[Place, bool]:
    """The nearest line that is not opskit's, and whether it is in rewritten code."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno), is_rewritten(frame.f_code)


class Profiler(Observer):
    """Each event tells what runs until the next one. The clock stops while it works that out.

    A trace function would see every line, but it changes which variables are alive.
    """

    def __init__(self, rewrite: Rewrite, package: str = "") -> None:
        super().__init__(rewrite, package)
        self.seconds = defaultdict[tuple[Place, Verdict], float](float)
        self._work: tuple[Place, Verdict] | None = None
        self._since = perf_counter()
        self._is_inside = False  # of a step, an interruption or a flush
        self._recorded: list[tuple[Place, float]] = []  # the pending steps, and what each took
        self._plain_loops: set[Place] = set()
        self._own_calls: dict[tuple[Site, Rule], Verdict] = {}
        self._cause, self._callee = "", None

    def _lap(self) -> float:
        before, self._since = self._since, perf_counter()
        return self._since - before

    def charge(self) -> None:
        """The time since the last event goes to the present work."""
        seconds = self._lap()
        if self._work:
            self.seconds[self._work] += seconds

    def _begin(self, place: Place, verdict: Verdict, seconds: float = 0) -> None:
        self._work = place, verdict
        self.seconds[self._work] += seconds
        self._lap()

    @property
    def state(self) -> State:
        """Nearly every hook reads it. So a new line shows here, at no cost to an ordinary call."""
        if not self._is_inside:
            self.charge()
            place, is_fused = _here()
            if is_fused and not (self._work and self._work[0] == place):
                self._begin(
                    place, advice.PLAIN_LOOP if place in self._plain_loops else advice.PYTHON
                )
            self._lap()
        return vars(self)["state"]

    @state.setter
    def state(self, state: State) -> None:
        vars(self)["state"] = state

    def _timed(self, method: Any, *args: Any) -> tuple[Any, float]:
        """Its result, and its time apart from any flush."""
        self.charge()
        self._is_inside = True
        try:
            return method(*args), self._lap()
        finally:
            self._is_inside = False

    def step(self, site: Site, rule: Rule, args: Args, names: tuple[str, ...] = ()) -> Any:
        if self._is_inside:
            return super().step(site, rule, args, names)
        before, activity, self._cause = vars(self)["state"], self.activity, ""
        result, seconds = self._timed(super().step, site, rule, args, names)
        place, is_active = _here()[0], self.activity > activity
        operands = [*operands_in(args)]
        if any(map(is_pending, [result, *operands])) or (
            is_active and vars(self)["state"] not in (ROOT, before)
        ):
            self._recorded.append((place, seconds))
            self._begin(place, advice.PYTHON)
        elif is_active and not self._cause:
            if (site, rule) not in self._own_calls:
                is_large = any(map(self._is_large, operands))
                self._own_calls[site, rule] = advice.of_own_call(rule, args, names, is_large)
            self._begin(place, self._own_calls[site, rule], seconds)
        else:
            self._begin(place, self._verdict(site, operands), seconds)
        return result

    def _verdict(self, site: Site, operands: list[Any]) -> Verdict:
        """Of an operation that was not recorded."""
        if self._cause:
            return advice.of_operation(self._cause, operands)
        if site.is_erratic:
            return advice.ERRATIC
        if not any(map(self._is_large, operands)):
            return advice.SMALL
        return Verdict("NumPy", str(self.declined)) if self.declined else advice.NO_KERNEL

    def calls_library(self, function: Any) -> bool:
        self._callee = function
        return super().calls_library(function)

    def interrupt(self, cause: str, operands: Sequence[object] = ()) -> Any:
        self._cause, callee, self._callee = cause, self._callee, None
        if self._is_inside:
            return super().interrupt(cause, operands)
        result, _ = self._timed(super().interrupt, cause, operands)
        place = _here()[0]
        if callee is not None:
            self._begin(place, advice.of_call(callee, cause, operands))
        elif cause.startswith("a loop"):
            self._plain_loops.add(place)
            self._begin(place, advice.PLAIN_LOOP)
        else:
            self._begin(place, advice.of_operation(cause, operands_in(operands)))
        return result

    def _run(self) -> None:
        """The steps that share a flush get equal parts of its time."""
        was_inside, events = self._is_inside, len(self.events)
        try:
            _, seconds = self._timed(super()._run)
        finally:
            self._is_inside = was_inside
        steps, self._recorded = self._recorded or [(_here()[0], 0)], []
        verdict = advice.FUSED if len(self.events) > events else advice.NO_KERNEL
        for place, own in steps:
            self.seconds[place, verdict] += own + seconds / len(steps)
        self._lap()
