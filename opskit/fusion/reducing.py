"""Reduces a pending value without storing it. The steps that feed it stay on the tape."""

from typing import Any

import numpy as np

from opskit.backends.cuda.arrays import as_result
from opskit.frontend.reports import report
from opskit.fusion import program
from opskit.fusion.call_sites import CallSite
from opskit.fusion.evaluation import Evaluator
from opskit.fusion.operands import Access
from opskit.fusion.structure import ErrorFlags, Request
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.options import current


class ReducingEvaluator(Evaluator):
    _reduced_at: tuple[object, ...] = ()

    def reduce(self, tracer: Any, request: Request, label: str, unfused: Any, finish: Any) -> Any:
        """`finish(unfused(array))`. Pending steps feed the reduction, and stay pending."""
        finish = finish or (lambda total: total)
        with self._lock:
            if self._reporter.owed:
                raise self._reporter.owed
            if self._observer and self.is_open:
                self._observer.on_reduction(label, CallSite.here())
            reducer = self._reducer(tracer, request)
            if reducer is None:
                is_stale = tracer._position is not None or self._tape.will_write(tracer._value)
                if is_stale:
                    self._flush()
                return self.evaluate(lambda x: finish(unfused(x)), (tracer,), {}, Access.READ)
            total, bits = self._run_reducer(reducer)

            def conclude() -> Any:
                if bits:
                    report("reduce", bits, "numpy")
                is_scalar = type(total) is np.ndarray and not total.ndim
                return finish(total[()] if is_scalar else as_result(total))

            return self.evaluate(conclude, (), {}, Access.VIEW)

    def _reducer(self, tracer: Any, request: Request) -> Any:
        if tracer._position is None or not tracer._form.ndim:
            return None
        place = CallSite.here()[:2]
        if place in self._reduced_at:  # a loop would compute all its earlier rounds again
            return None
        self._reduced_at += (place,)
        request = request._replace(checks_underflow=watches_underflow())
        reducer = program.reducer_for(
            tuple(self._tape.structure), tracer._position, request, current.get()
        )
        return reducer if reducer.is_possible else None

    def _run_reducer(self, reducer: Any) -> tuple[Any, int]:
        tape, outcome = self._tape, []

        def run() -> tuple[ErrorFlags, list[Any]]:
            errors = ErrorFlags()
            outcome.extend(reducer.run(tape.arrays, errors))
            tape.silence(reducer.assembly.steps)
            # Any other step that has something to report must keep its turn among these.
            others, kernels = tape.check() if errors else ({}, [])
            return errors | others, [reducer, *kernels]

        self._conclude(tape, run)
        return outcome[0], outcome[1]
