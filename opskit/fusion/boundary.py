"""Where arrays become tracers as they enter a fused function, and arrays as they leave it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import setitem
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from opskit.backends.cuda.arrays import as_result
from opskit.fusion.arrays import is_traceable
from opskit.fusion.deferred import Deferred
from opskit.fusion.operands import is_inert
from opskit.fusion.trace import Trace
from opskit.fusion.tracer import Tracer

SEARCH_EFFORT = 4000  # references that are followed in search of tracers that escaped


def _rebuilt(original: tuple[Any, ...], items: list[Any]) -> Any:
    """The same tuple if nothing in it has changed, and otherwise one of its type."""
    if all(new is old for new, old in zip(items, original, strict=True)):
        return original
    return getattr(type(original), "_make", tuple)(items)


def _is_rebuildable(x: Any) -> bool:
    return type(x) is tuple or (issubclass(type(x), tuple) and hasattr(x, "_make"))


def _replaced(x: Any, replace: Callable[[Any], Any]) -> Any:
    if type(x) is Tracer:
        if x._trace.is_open:  # the function is called by another
            return x
        x = as_result(x._value)
    if is_traceable(x):
        return replace(x)
    return _rebuilt(x, [_replaced(item, replace) for item in x]) if _is_rebuildable(x) else x


def replace_arrays(
    args: tuple[Any, ...], keywords: dict[str, Any], replace: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Looks into tuples. Lists and dicts are the caller's own, and stay as they are."""
    if keywords:
        keywords = {name: _replaced(x, replace) for name, x in keywords.items()}
    return tuple([_replaced(x, replace) for x in args]), keywords


def take_in(
    trace: Trace, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments with one tracer for each array."""
    tracers: dict[int, Any] = {}

    def tracer_for(array: Any) -> Any:
        if id(array) not in tracers:
            tracers[id(array)] = trace.new_tracer(array)
        return tracers[id(array)]

    taken = replace_arrays(args, keywords, tracer_for)
    trace.fit_to(tracers.values())
    return taken


def hand_back(x: Any) -> Any:
    """`x` with arrays for the tracers of finished calls, through tuples."""
    if type(x) is Tracer:
        return x if x._trace.is_open else as_result(x._value)
    if type(x) is Deferred:
        return x if x._session.is_open else x._term.value
    return _rebuilt(x, [*map(hand_back, x)]) if _is_rebuildable(x) else x


def _places(holder: Any) -> Iterator[tuple[Any, Callable[[Any], None] | None]]:
    """What `holder` refers to, each with a way to replace it if there is one."""
    kind = type(holder)
    if issubclass(kind, dict):
        for key, item in list(islice(reversed(dict.items(holder)), SEARCH_EFFORT)):
            yield item, partial(dict.__setitem__, holder, key)
    elif kind is deque or issubclass(kind, list):
        for index in reversed(range(len(holder))):  # what is new tends to be at the end
            yield holder[index], partial(setitem, holder, index)
    elif issubclass(kind, tuple):
        yield from ((item, None) for item in holder)
    elif kind is CellType:
        with suppress(ValueError):
            yield holder.cell_contents, partial(setattr, holder, "cell_contents")
    elif kind is FunctionType:
        yield from ((x, None) for x in (*(holder.__closure__ or ()), holder.__globals__))
    elif kind is MethodType:
        yield from ((holder.__self__, None), (holder.__func__, None))
    if issubclass(kind, type | ModuleType) or kind in (Tracer, Deferred):
        return
    with suppress(AttributeError):
        yield object.__getattribute__(holder, "__dict__"), None
    for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
        for slot in vars(base).values():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    yield slot.__get__(holder), partial(slot.__set__, holder)


def replace_escaped(holders: Iterable[Any], any_left: Callable[[], object]) -> None:
    """Replace the tracers that can be reached from `holders`, nearest first.

    Any that are not found go on working, as proxies for their arrays.
    """
    queue, seen, effort = deque(holders), set(), SEARCH_EFFORT
    while queue and effort > 0 and any_left():
        holder = queue.popleft()
        if id(holder) in seen:
            continue
        seen.add(id(holder))
        for item, replace in _places(holder):
            if replace and (real := hand_back(item)) is not item:
                replace(real)
                item = real
            else:
                effort -= 1
            if not is_inert(item):
                queue.append(item)
            if effort <= 0 or not any_left():
                return
