"""The tracer, which stands for a value that is not computed yet, and what else a hook may meet."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from types import CodeType, EllipsisType, NoneType
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray, as_result
from opskit.fusion.forms import SCALAR_FORMS, Form, form_of
from opskit.runtime.descriptor import OVERLAP_EFFORT
from opskit.runtime.layouts import layout_of

if TYPE_CHECKING:
    from opskit.fusion.breaks import Observer
    from opskit.fusion.evaluation import Evaluator
    from opskit.fusion.structure import View
    from opskit.fusion.terms import Term

ARRAYS = {np.ndarray, np.memmap}  # any other subclass has its own idea of the operators
_INERT = {*SCALAR_FORMS, NoneType, EllipsisType, range, str, bytes, type}
_INERT |= {np.datetime64, np.timedelta64, np.longdouble, np.clongdouble, np.str_, np.bytes_}
LONGEST_SHAPE = 64
REWRITTEN = object()  # the last constant of rewritten code


class Tracer:
    """An array or a container that is pending, or that has its `value` by now.

    It has no operators of its own. It lives only in the variables and on the stack of rewritten
    code, and in the tuples, lists and dicts that such code has just built.
    """

    __slots__ = (
        "__weakref__",
        "base",
        "form",
        "is_derived",
        "make",
        "position",
        "selection",
        "term",
        "trace",
        "value",
        "view",
    )
    __hash__ = None  # type: ignore[assignment]
    form: Form
    view: "View"
    make: partial[Any]  # gives the view from the value of its base

    def __init__(self, trace: "Evaluator") -> None:
        self.trace, self.is_derived = trace, False
        self.value: Any = None
        self.position: int | None = None  # on the tape, of a pending array
        self.term: Term | None = None  # of a pending container
        self.selection: Any = None  # of `x[mask]`, while its length is not known
        self.base: Tracer | None = None  # of a view, whose writes it shares

    def fill(self, arrays: list[Any], observer: "Observer | None") -> None:
        """With its value from a tape that has run. A view comes after its base."""
        if self.base is not None:
            value = self.base.value
            self.value = None if value is None else self.make(value)
        else:
            value = arrays[self.position or 0]
            self.value = value[()] if self.form.is_scalar and value is not None else value
        self.position = self.base = None
        if observer and self.is_derived and self.value is not None and not self.form.is_scalar:
            observer.mark_derived(self.value)

    def __bool__(self) -> bool:
        """From Python 3.13 on, a comparison in a condition asks this at once."""
        if is_scalar(self):
            self.trace.settled((self,), decides=True)
        else:
            self.trace.interrupt("bool() needs the values", (self,), reads=True)
        return bool(real(self))

    def __repr__(self) -> str:
        """For a debugger, which must not change when anything runs."""
        return "<opskit tracer of a pending value>" if self.value is None else repr(real(self))


@dataclass(eq=False)
class Method:
    """A method of a tracer or a device array, between its lookup and its call."""

    owner: Any
    name: str

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        """If it was put away for other code, which runs only when nothing is pending."""
        return real(self)(*args, **keywords)


def is_rewritten(code: CodeType) -> bool:
    return bool(code.co_consts) and code.co_consts[-1] is REWRITTEN


def real(x: Any) -> Any:
    """What other code gets for `x`, which must not be pending."""
    if type(x) is Tracer:
        if x.value is None:
            raise RuntimeError("this array was lost when its fused function failed to compute it")
        return as_result(x.value)
    return getattr(real(x.owner), x.name) if type(x) is Method else x


def viewed(steps: Iterable[tuple[Any, Any]], array: Any) -> Any:
    """Each step is a function that makes a view, and one that does so on a bare layout."""
    for function, on_layout in steps:
        is_on_device = type(array) is DeviceArray
        array = array.viewed(function, on_layout(array.layout)) if is_on_device else function(array)
    return array


def is_scalar(x: Any) -> bool:
    """Whether `x` is the tracer of a NumPy scalar, which a reduction gives."""
    return type(x) is Tracer and hasattr(x, "form") and x.form.is_scalar


def is_unsettled(x: Any) -> bool:
    """Whether `x` is a tracer that most operations cannot take until `Evaluator.settled` has."""
    return type(x) is Tracer and (x.selection is not None or is_scalar(x))


def is_inert(x: Any) -> bool:
    """Whether using `x` surely runs no other code, and reaches no array's memory."""
    if type(x) is tuple:
        return len(x) <= LONGEST_SHAPE and all(map(is_inert, x))
    if type(x) in _INERT:
        return True
    if type(x) is slice:
        return _INERT.issuperset((type(x.start), type(x.stop), type(x.step)))
    return issubclass(type(x), np.dtype)


def form_of_operand(x: Any) -> Form:
    """Of a tracer of an array, an ndarray or a device array."""
    if type(x) is Tracer:
        if x.value is None:
            return x.form
        x = x.value
    return form_of(x if type(x) in ARRAYS or type(x) is DeviceArray else DeviceArray(x))


def overlap(one: Any, other: Any) -> bool:
    return np.may_share_memory(layout_of(one), layout_of(other), max_work=OVERLAP_EFFORT)
