"""A mode in which each hit in the trace tree is derived again, and the two are compared.

A fact that a rule reads and no guard checks would otherwise be a silent wrong answer.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from opskit.runtime.error_state import PACKAGE, error_state
from opskit.runtime.options import current
from opskit.schedule.nodes import Input, Number, Reduce, Step, Update, View
from opskit.schedule.sizes import MISS, Script, hint
from opskit.trace.edges import CallDerivation
from opskit.trace.recorder import Recorder, derive
from opskit.trace.settings import setting_for
from opskit.trace.tree import Call, Tracer


def _form(form):
    dtype, shape, strides, on_device = hint(form)
    steps = [step for step, n in zip(strides, shape, strict=True) if n > 1]
    return dtype, type(dtype), dtype.metadata, shape, steps, on_device


def _operand(nodes, values, position):
    node = nodes[position]
    if type(node) is Number:
        return node.form.dtype, values[position].tobytes()
    if type(node) is View:
        return _form(node.form), hint(node.window.offset), _operand(nodes, values, *node.operands)
    if type(node) is Input:
        return _form(node.form)
    return _form(node.form), getattr(node, "fragment", None)


def _flat(x):
    return [y for item in x for y in _flat(item)] if type(x) in (tuple, list) else [x]


def _records(edge):
    return "state" in edge.__code__.co_names and "flush" not in edge.__code__.co_names


def _outcome(edge, recorder, rule, args, names):
    """What an edge does, in terms of the present values. None if its guards fail."""
    before, values = recorder.state, recorder.values[: recorder.state.count]
    scratch = SimpleNamespace(**vars(recorder))
    vars(scratch).update(tracers=[*recorder.tracers], has_handlers=False, hold=lambda x: x)
    scratch.flush_if_it_may_raise = lambda: None
    result = edge(scratch, values, rule, args, names)
    if result is MISS:
        return None
    facts, found = scratch.state.facts(), []
    with Script(values).activated():
        for x in _flat(result):
            symbol = facts.symbols[x.position] if type(x) is Tracer else x
            is_array = hasattr(symbol, "form")
            found.append(_form(symbol.form) if is_array else type(symbol))
            found.append(x if type(x) in (int, bool) else None)
        for position, node in facts.nodes.items():
            if position >= before.count and isinstance(node, Step | Reduce | Update):
                operands = [_operand(facts.nodes, values, x) for x in node.operands]
                what = [
                    getattr(node, x, None) for x in ("fragment", "name", "axes", "order", "checks")
                ]
                found.append((_form(node.form), operands, what))
        found += [(hint(x.region.offset), len(x.overlaps)) for x in facts.stores.values()]
    return found, scratch.state.hazard


@contextmanager
def rederiving():
    """Yields a list that gains an item for each hit that was compared."""
    step, compared = Recorder.step, []

    def checked(self, site, rule, args, names=()):
        self.setting = setting_for(error_state.get(), current.get(), self.min_size)
        for edge in self.state.edges.get(site, ()):
            if _records(edge) and (hit := _outcome(edge, self, rule, args, names)):
                call = Call(self.state.count, site, rule, args, names, None, self.setting, None)
                again, _ = derive(self, call)
                assert _records(again)
                np.testing.assert_equal(repr(hit), repr(_outcome(again, self, rule, args, names)))
                compared.append(rule.name)
                break
        return step(self, site, rule, args, names)

    # Warnings then pass over this frame, to the line of the program.
    checked.__code__ = checked.__code__.replace(co_filename=PACKAGE + "rederiving.py")
    with (
        patch.object(Recorder, "step", checked),
        patch.object(CallDerivation, "_run_alone", return_value=None),  # it would hide its state
    ):
        yield compared
