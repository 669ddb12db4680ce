"""Arithmetic on the scalars that reductions give. It waits with them, so that they share a pass."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opskit.frontend.arguments import Args, Keywords
from opskit.fusion.call_sites import CallSite, setting_now, under
from opskit.fusion.forms import SCALAR_FORMS
from opskit.fusion.structure import ERRORS, host_node
from opskit.fusion.tape import OTHER_ERROR, Origin
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import is_inert, is_scalar, real

# Besides Python's operators. NumPy's bits are opskit's for these, and no value makes them raise.
FUNCTIONS = np.sqrt, np.maximum, np.minimum, np.subtract, abs


def record(trace: Trace, function: Callable[..., Any], args: Args, keywords: Keywords) -> Any:
    """None if the call cannot wait. It is tried on ones, for the dtype of its result."""
    setting, tape = setting_now(), trace.tape
    waiting = {at: x for at, x in enumerate(args) if is_scalar(x) and x.value is None}
    given = [None if at in waiting else real(x) if is_scalar(x) else x for at, x in enumerate(args)]
    if not waiting or not is_inert((*given, *keywords.values())) or trace.is_crowded():
        return None
    if len(args) > 2 or keywords.keys() - {"dtype", "copy"}:  # `casting` may depend on the value
        return None
    may_raise = trace.errors_raise(setting)
    dtypes = [x.form.dtype for x in waiting.values()]
    if (may_raise and trace.has_handlers) or any(dtype.kind not in "biuf" for dtype in dtypes):
        return None
    places = list(waiting)

    def call(*values: Any) -> Any:
        filled = dict(enumerate(given)) | {at: x[()] for at, x in zip(places, values, strict=True)}
        return function(*filled.values(), **keywords)

    try:
        with under(setting, None):
            example = call(*(dtype.type(1) for dtype in dtypes))
    except (ArithmeticError, TypeError, ValueError):
        return None
    if not isinstance(example, np.generic) or type(example) not in SCALAR_FORMS:
        return None
    operands, result = [x.position for x in waiting.values()], SCALAR_FORMS[type(example)]
    origin = Origin(call, setting, operands, {}, None, CallSite.here())
    tape.host_steps.append(position := tape.add(host_node(result), ERRORS, operands, origin))
    tape.small_steps += 1
    tape.may_raise |= may_raise * OTHER_ERROR
    return trace.new_tracer(any(x.is_derived for x in waiting.values()), position, result)
