"""Reduces a pending value without storing it. The steps that feed it stay on the tape."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import as_result
from opskit.frontend.reports import report
from opskit.fusion import program
from opskit.fusion.call_sites import CallSite, attentively
from opskit.fusion.evaluation import Access, Evaluator
from opskit.fusion.structure import ErrorFlags, Request
from opskit.fusion.tracer import Tracer
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.options import current

Function = Callable[[Any], Any]


class ReducingEvaluator(Evaluator):
    _in_loops: frozenset[object] = frozenset()

    def reduce(
        self, x: Any, request: Request, label: str, unfused: Function, finish: Function
    ) -> Any:
        """`finish(unfused(x))`. Pending steps feed the reduction, and stay pending."""
        self.activity += 1
        if self.observer and self.is_large(x):
            cause = f"{label} is needed before later steps"
            self.observer.on_pause(cause, CallSite.here(), self.observer.is_derived(x))
        reducer = self._reducer(x, request) if self.is_pending(x) else None
        if reducer is None:
            if self.pending and self._waits_for_tape((x,), Access.READ):
                self.flush()
            return self.evaluate(
                lambda x: finish(unfused(x)), (x,), {}, Access.READ, is_native=False
            )
        tape, errors = self.tape, ErrorFlags()
        with attentively(tape.on_device or tape.options.engine == "cuda"):
            total, flags = reducer.run(tape.arrays, errors)
        tape.silence(reducer.assembly.steps)
        if self.observer:
            self.observer.on_kernels([reducer])
        if errors:  # any other step that has something to report must keep its turn among these
            tape.report(errors | tape.check(self.observer))

        def conclude() -> Any:
            if flags:
                report("reduce", flags, "numpy")
            is_scalar = type(total) is np.ndarray and not total.ndim
            return finish(total[()] if is_scalar else as_result(total))

        return self.evaluate(conclude, (), {}, Access.VIEW, is_native=False)

    def _reducer(self, tracer: Tracer, request: Request) -> "program.Reducer | None":
        place, goal = CallSite.here()[:2], (tracer.position, request)
        if place in self.tape.reduced_at:  # each round would compute all the earlier ones again
            self._in_loops |= {place}
        if place in self._in_loops:
            return None
        if not self.tape.deserves_kernel(self.subject, self.observer, goal):
            return None
        self.tape.reduced_at.add(place)
        request = request._replace(checks_underflow=watches_underflow())
        structure = tuple(self.tape.structure)
        reducer = program.reducer_for(structure, tracer.position, request, current.get())
        return reducer if reducer.is_possible else None
