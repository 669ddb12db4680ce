"""What rewritten code shows its operands to, just before each instruction.

`hook[operands]` returns the real values for the instruction to run on. Unless that is one of the
few harmless ones here, all that is pending has run by then. So no other code ever meets a tracer.

A `Shortcut` may spare the instruction. It returns `(True, result)` or `(False, real values)`.
"""

import operator
from collections.abc import Callable
from functools import partial
from types import CellType
from typing import Any

import numpy as np

from opskit.capture import calls
from opskit.capture.calls import SEQUENCES
from opskit.capture.capture import Capture, is_inert, running
from opskit.internals.cpython_objects import references_to
from opskit.trace.lookups import ABSENT, class_attribute
from opskit.trace.operands import MAX_ITEMS, is_pending, real
from opskit.trace.symbols import NEEDS_REDUCTION, Scalar
from opskit.trace.tree import ROOT, Site, Tracer

Answer = tuple[bool, Any]
# On the stack in place of the interpreter's own, which no tuple may hold. From Python 3.14 on,
# the handler of a `with` statement calls it, with `__exit__` as the first argument.
NULL = partial(operator.call)
STORED = "an array is stored outside the function's own variables"
_SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


class Hook(Site):
    def __getitem__(self, operands: Any) -> Any:
        raise NotImplementedError


class Shortcut(Hook):
    pass


class Barrier(Hook):
    """For an instruction that is never recorded. Pending steps run first, unless it is harmless."""

    def __init__(
        self, cause: str, is_harmless: Callable[[Capture, Any], bool], reads: bool = False
    ):
        self._cause, self._is_harmless, self._reads = cause, is_harmless, reads

    def __getitem__(self, x: Any) -> Any:
        capture = running.capture
        if capture.state is not ROOT and not self._is_harmless(capture, x):
            capture.interrupt(self._cause, (x,) if self._reads else ())
        return real(x) if type(x) is Tracer else x


class Barriers(Hook):
    """The same for an instruction of several operands."""

    def __init__(self, each: Hook) -> None:
        self._each = each

    def __getitem__(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple([self._each[x] for x in operands[::-1]])


def _is_inert(_: Capture, x: object) -> bool:
    return is_inert(x)


def _never(_: Capture, x: object) -> bool:
    return False


TRUTH = Barrier("bool() needs the values", lambda _, x: type(x) in SEQUENCES or is_inert(x), True)
FORMAT = Barrier("format() needs the values", _is_inert, True)
VALUE = Barrier("a key or a bound needs the values", _is_inert, True)
CONTAINS = Barrier("`in` needs the values", lambda _, x: type(x) is dict or is_inert(x), True)
COPY = Barrier(
    "a sequence is unpacked",
    lambda capture, x: not capture.has_tracers(x) if type(x) in SEQUENCES else is_inert(x),
)
STORE = Barrier(STORED, _never)
OTHER = Barrier("other code runs", _never)
# Without handlers the context is harmless, and a step that raised here would keep it from ending.
EXIT = Barrier("other code runs", lambda capture, _: not capture.has_handlers)


class Identity(Hook):
    """A pending array is another object than all others. NumPy has only two bools."""

    def __getitem__(self, operands: tuple[Any, Any]) -> tuple[Any, ...]:
        x, y = operands
        if x is not None and y is not None and (is_pending(x) or is_pending(y)):
            capture = running.capture
            if capture.state.is_closed:  # `histogram` may return the very edges that it was given
                capture.flush()
            elif all(is_pending(each) or type(each) in (bool, np.bool) for each in operands):
                symbols = capture.state.facts().symbols
                positions = [each.position for each in operands if is_pending(each)]
                if Scalar in {type(symbols.get(at)) for at in positions}:
                    capture.interrupt(NEEDS_REDUCTION)
        return x if is_pending(x) else real(x), y if is_pending(y) else real(y)


class Display(Hook):
    """After a tuple, list or dict is built."""

    def __getitem__(self, holder: Any) -> Any:
        return running.capture.hold(holder)


class Append(Hook):
    def __getitem__(self, holder: list[Any]) -> None:
        capture = running.capture
        if len(holder) > MAX_ITEMS and capture.has_tracers(holder[-1]):
            capture.interrupt("a long list is built")  # or every flush would search all of it
        holder[-1] = capture.item_for(holder, holder[-1])


class Cell(Hook):
    """After a store into one of the function's own cells."""

    def __getitem__(self, cells: list[CellType]) -> None:
        capture = running.capture
        if capture.state is not ROOT or capture.has_results:
            capture.holders.pop(id(cells[0]), None)
            is_shared = references_to(cells, 0) > 1  # with a closure, which a thread may be running
            if id(capture.hold(cells[0])) in capture.holders and is_shared:
                capture.interrupt(STORED)


class Slice(Hook):
    """After one is built. No slice keeps a tracer."""

    def __getitem__(self, x: slice) -> slice:
        if type(x.start) is Tracer or type(x.stop) is Tracer or type(x.step) is Tracer:
            return slice(VALUE[x.start], VALUE[x.stop], VALUE[x.step])
        return x


class Keys(Hook):
    """Before a dict is built from keys and values in turn. It hashes the keys."""

    def __getitem__(self, operands: tuple[Any, ...]) -> list[Any]:
        return [x if at % 2 else VALUE[x] for at, x in enumerate(operands)][::-1]


class Enter(Hook):
    def __getitem__(self, context: Any) -> Any:
        calls.enter(running.capture, context)
        return real(context)


class SpecialMethod(Hook):
    """From Python 3.14 on, a context manager's two methods are looked up, and then called."""

    def __init__(self, number: int) -> None:
        self._name = _SPECIAL_METHODS[number]

    def __getitem__(self, context: Any) -> Any:
        calls.enter(running.capture, context)
        kind = type(context := real(context))
        if (method := class_attribute(kind, self._name)) is ABSENT:
            raise TypeError(
                f"{kind.__name__!r} object does not support the context manager protocol"
            )
        return method.__get__(context, kind) if hasattr(method, "__get__") else method


class Release(Hook):
    """Before variables die, whose finalisers may read what is still to be written, or free it."""

    def __init__(self, is_return: bool) -> None:
        self._is_return = is_return

    def __getitem__(self, _: object) -> None:
        state = (capture := running.capture).state
        if state.borrows or capture.has_finalisers or (self._is_return and state.targets):
            capture.flush()


class Rebind(Hook):
    """Before a variable gets a computed value. Its old one's finaliser may write an input."""

    def __getitem__(self, _: object) -> None:
        if running.capture.has_finalisers:
            running.capture.flush()
