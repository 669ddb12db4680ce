"""The one table of rules: a callable, and how a call of it is recorded.

A rule is a plain function with the callable's signature, over the values of `symbols.py`. It runs
only when a call is new to the trace tree. To decline, it raises Fallback with the reason, or
NoGain if that is no graph break. Whatever was pending then runs, and the call is tried once more
before NumPy gets it.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
ANY_SIZE, PENDING_ONLY = 0, sys.maxsize
NATIVE: Any = object()  # in place of a result: the caller is to make the call, on real operands


@dataclass(eq=False)
class Rule:
    """`function` is what the user called. A method takes its array first.

    A call that is not recorded goes to `own`, opskit's counterpart, if its operands are on a GPU
    or if `prefers_own` says so of the types of its arrays and scalars. `for_containers` gives the
    function that means the same on the arrays within pandas, xarray and Dask objects.
    """

    name: str
    function: Function
    record: Function
    inputs: int = sys.maxsize  # later arguments may be written, as may `out`; with -1, any may
    min_size: int | None = None  # of the operands, where the usual limit does not fit the rule
    own: Function | None = None
    prefers_own: Callable[[Sequence[Any]], bool] | None = None
    for_containers: Callable[[], Function] | None = None
    rounds: bool = False  # it takes a kernel at every size, so a small call is recorded too
    warns: bool = False  # by itself, as of an empty slice, so a call must not be tried twice
    is_alone: bool = False  # its caller has nothing pending, and flushes at once


FUNCTIONS: dict[int, Rule] = {}  # by identity, since hashing a user's callable may run its code
METHODS: dict[str, Rule] = {}  # of arrays
ATTRIBUTES: dict[str, Rule] = {}
Finder = Callable[[Any], Rule | None]


def _method(name: str) -> Function:
    return lambda array, /, *args, **keywords: getattr(array, name)(*args, **keywords)


def _attribute(name: str) -> Function:
    return lambda array: getattr(array, name)


def rule(*callables: Function | str, **facts: Any) -> Callable[[F], F]:
    """A decorator that enters a rule. `"sum"` names an array's method, and `".T"` an attribute."""

    def enter(record: F) -> F:
        for each in callables:
            if not isinstance(each, str):
                FUNCTIONS[id(each)] = Rule(each.__name__, each, record, **facts)
            elif each.startswith("."):
                ATTRIBUTES[each[1:]] = Rule(each[1:], _attribute(each[1:]), record, **facts)
            else:
                METHODS[each] = Rule(each, _method(each), record, **facts)
        return record

    return enter


# For the callables that are too many to list, such as ufuncs' methods, by their type's identity.
_FINDERS: dict[int, Finder] = {}


def finder(*kinds: type) -> Callable[[Finder], Finder]:
    def enter(find: Finder) -> Finder:
        _FINDERS.update(dict.fromkeys(map(id, kinds), find))
        return find

    return enter


def rule_for(function: object) -> Rule | None:
    if found := FUNCTIONS.get(id(function)):
        return found
    return find(function) if (find := _FINDERS.get(id(type(function)))) else None
