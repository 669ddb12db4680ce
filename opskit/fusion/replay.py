"""Runs a composition's kernels again without tracing it again.

Recording `nanstd` takes as long as reading a million elements. But unlike a user's function, a
composition's steps follow from its arguments' forms alone, as long as it looks at no element.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opskit.frontend.arguments import Keywords, NoGain
from opskit.fusion.breaks import Observer
from opskit.fusion.call_sites import SMALLEST_TRACED
from opskit.fusion.program import program_for
from opskit.fusion.tape import Tape
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import ARRAYS, Tracer, is_inert
from opskit.internals.numpy_internals import NO_VALUE
from opskit.runtime.error_state import error_modes
from opskit.runtime.options import current
from opskit.runtime.plan_cache import key_of, plans, remember

SMALLEST_ALONE = 2**18  # elements that repay a trace which nothing else joins
Body = Callable[[Trace, Keywords], Any]
Alarm = tuple[Any, Callable[[], None]]  # a condition, and what to do if it holds anywhere


class NeedsValuesError(Exception):
    """The steps cannot be replayed."""


class Rehearsal(Trace):
    """A trace that records every step, and runs none."""

    def __init__(self) -> None:
        super().__init__(Observer(), None)
        self.alarms: list[Alarm] = []
        self._records_all = True

    def _run(self, tape: Tape) -> None:
        if tape.steps:
            raise NeedsValuesError

    def evaluate(self, *args: Any, **keywords: Any) -> Any:
        raise NeedsValuesError


class Replay:
    """What `body` does to its first argument, for any array like it. Raises NeedsValuesError."""

    def __init__(self, body: Body, arguments: Keywords) -> None:
        array, axes = next(iter(arguments.values())), arguments["axis"]
        # A scalar is computed as an array of one element, or its steps would be the interpreter's.
        is_whole = axes is None or np.size(axes) == array.ndim
        self._is_scalar = is_whole and arguments.get("keepdims") is False
        trace = Rehearsal()
        with trace:
            try:
                result = body(
                    trace, arguments | {"keepdims": True} if self._is_scalar else arguments
                )
                tape = trace.tape
            finally:
                trace.tape = Tape()
        values = [result, *(x for x, _ in trace.alarms if not isinstance(x, np.bool))]
        are_pending = all(type(x) is Tracer and x.base is None and x.form.ndim for x in values)
        memory = [x.__array_interface__ for x in tape.memory.values()]
        if not are_pending or tape.stores or memory != [array.__array_interface__]:
            raise NeedsValuesError
        (self._input,), self._result = tape.memory, result.position
        self._alarms = [(x.position if type(x) is Tracer else x, act) for x, act in trace.alarms]
        self._scalars = [None if at == self._input else x for at, x in enumerate(tape.arrays)]
        goal = tape.goal({x.position for x in values})
        self._program = program_for(tuple(tape.structure), goal, tape.options, False)

    def run(self, array: np.ndarray) -> Any:
        """None if a step has a floating-point error, which only a trace knows how to report."""
        arrays = list(self._scalars)
        arrays[self._input] = array.view(np.ndarray)
        arrays, errors = self._program.run(arrays, None)
        if errors:
            return None
        for condition, act in self._alarms:
            if arrays[condition].any() if type(condition) is int else condition:
                act()
        return arrays[self._result].flat[0] if self._is_scalar else arrays[self._result]


def replayed(body: Body, arguments: Keywords) -> Any:
    """The result for one array and its settings, once such calls add up to enough, or None."""
    (_, array), *rest = arguments.items()
    options = current.get()
    if type(array) not in ARRAYS or array.size < SMALLEST_TRACED or options.engine != "auto":
        return None
    settings = {name: x for name, x in rest if x is not NO_VALUE}
    # A key does not tell an initial 0.0 from -0.0.
    if "axis" not in settings or "initial" in settings or not is_inert((*settings.values(),)):
        return None
    key = key_of((body, *error_modes().values()), options, [array], settings)
    found = plans.get(key, 0)
    if type(found) is int:  # the elements so far
        found += array.size
        try:
            found = remember(key, found if found < SMALLEST_ALONE else Replay(body, arguments))
        except NeedsValuesError:
            found = remember(key, None)
        except NoGain as why:
            found = remember(key, str(why))
    if type(found) is str:
        raise NoGain(found)
    return found.run(array) if type(found) is Replay else None
