"""Lets `explain` run a function again and again, and leave the user's data as it was.

The arguments are copied. What the function reaches in other ways, such as through a global or a
closure, cannot be exchanged for a copy. That is saved, and put back after each run.
"""

import copy
import gc
import io
import random
import sys
import weakref
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.producers import is_on_device
from opskit.capture.helpers import is_library_file
from opskit.capture.observer import owner_of
from opskit.containers import adapter_for, library_of
from opskit.frontend import functions
from opskit.frontend.operators import Operator
from opskit.random.generator import Generator
from opskit.trace.lookups import ABSENT, Wrapper
from opskit.trace.operands import ARRAYS, CONSTANTS, NUMBERS

Named = tuple[str, Any]  # an object, and what the user would call it
_ATOMS = NUMBERS | CONSTANTS - {type} | {bytes}
_CACHED: type = type(cache(int))
# These are never copied.
_CODE: tuple[type, ...] = (
    FunctionType,
    BuiltinFunctionType,
    ModuleType,
    type,
    Wrapper,
    Operator,
    _CACHED,
    weakref.ref,
)
_LINKS: dict[Any, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinFunctionType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    Wrapper | staticmethod | classmethod: ("__wrapped__",),
    np.random.Generator: ("bit_generator",),
}
_HOLD_ARRAYS = ("xarray", "scipy.sparse", "numpy.ma")  # libraries whose objects are only data
_ALIGNMENT = 64


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if type(x) is CodeType)
    return set(code.co_names).union(*inner)


def _fields(x: Any) -> dict[str, Any]:
    """The attributes that are the object's own, without running its code."""
    if type(x) is CellType:
        with suppress(ValueError):  # it is empty
            return {"cell_contents": x.cell_contents}
        return {}
    found = dict(vars(x)) if type(x).__dictoffset__ else {}
    for base in () if isinstance(x, type) else type(x).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = slot.__get__(x)
    return found


def _refusal(name: str, x: object, remedy: str = "") -> TypeError:
    return TypeError(f"explain cannot copy {name}, which is of type {type(x).__name__}{remedy}")


class Isolation:
    """For calls with these `values`. `package` is the user's, even if it is installed."""

    def __init__(self, values: list[Named], package: str) -> None:
        self._values, self._package = values, package
        self._undo: list[Callable[[], object]] = []
        self._frames: list[Any] = []  # of pandas
        self._parts = list(self._reach(values, through_code=False))
        shared = [(name, x) for name, x in self._parts if isinstance(x, _CODE)]
        hidden = [("np.random", np.random.rand), ("random", random.random)]
        for name, x in self._reach(shared + hidden, through_code=True):
            self._save(name, x)

    @contextmanager
    def copies(self) -> Iterator[list[Any]]:
        """Fresh copies of the values, for one run."""
        with ExitStack() as stack:
            for undo in self._undo:
                stack.callback(undo)
            for frame in self._frames:  # which gets the insides of a copy for the time being
                stack.callback(object.__setattr__, frame, "__dict__", vars(frame))
                object.__setattr__(frame, "__dict__", vars(frame.copy()))
            yield self._copied()

    # What can be reached

    def _is_users(self, x: object) -> bool:
        """Of a module, a class or a function."""
        name = str(x.__name__ if isinstance(x, ModuleType) else x.__module__)
        path = getattr(sys.modules.get(name), "__file__", None) or ""
        is_library = name in sys.builtin_module_names or is_library_file(path)
        return not is_library or name.partition(".")[0] == self._package not in ("opskit", "numpy")

    def _is_given_module(self, x: object) -> bool:
        """One of the user's that is an argument. Of others, only what code names is reached."""
        return (
            isinstance(x, ModuleType) and self._is_users(x) and any(x is y for _, y in self._parts)
        )

    def _has_fields(self, x: object) -> bool:
        """A library's own objects, such as loggers and pools of threads, are left alone."""
        if isinstance(x, type):
            return self._is_users(x)
        is_data = type(x) in (SimpleNamespace, CellType)
        is_data = is_data or str(type(x).__module__).startswith(_HOLD_ARRAYS)
        return is_data or self._is_users(type(x))

    def _globals_of(self, function: FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
        """The variables that it may name, in its own module and in the user's others."""
        names, spaces = _names_in(function.__code__), [function.__globals__]
        imported = (x for x in map(sys.modules.get, names) if isinstance(x, ModuleType))
        spaces += [vars(x) for x in imported if self._is_users(x)]
        for space in spaces:
            for name in names:
                yield space, name
                is_module = isinstance(x := space.get(name), ModuleType) and self._is_users(x)
                if is_module and all(vars(x) is not each for each in spaces):
                    spaces.append(vars(x))

    def _links(self, name: str, x: Any) -> Iterator[Named]:
        if isinstance(x, dict | list | tuple | set | deque):
            yield from ((name, item) for item in _items(x))
        elif isinstance(x, np.ndarray) and x.dtype == object:
            yield from ((name, item) for item in x.flat)
        elif isinstance(x, weakref.ref):
            yield name, x()
        elif self._is_given_module(x):
            yield name, {key: y for key, y in vars(x).items() if not key.startswith("__")}
        for kind, attributes in _LINKS.items():
            yield from ((name, getattr(x, each)) for each in attributes if isinstance(x, kind))
        if type(x) is _CACHED:  # its function and its results, but not the table of those
            for part in gc.get_referents(x):
                yield name, (*part.values(),) if type(part) is dict else part
        if self._has_fields(x):
            yield from ((f"{name}.{key}", item) for key, item in _fields(x).items())
            yield from ((name, base) for base in (x if isinstance(x, type) else type(x)).__mro__)
        if type(x) is FunctionType and self._is_users(x):
            yield from ((key, space.get(key)) for space, key in self._globals_of(x))
            yield f"a default of {x.__name__}", (x.__defaults__, x.__kwdefaults__, vars(x))
        if type(x) is FunctionType and (self._is_users(x) or hasattr(x, "__wrapped__")):
            yield from zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)

    def _reach(self, roots: Iterable[Named], through_code: bool) -> Iterator[Named]:
        unvisited, seen = deque(roots), dict[int, object]()
        while unvisited:
            name, x = unvisited.popleft()
            if id(x) not in seen:
                seen[id(x)] = x
                yield name.removesuffix(".cell_contents"), x
                if through_code or not isinstance(x, _CODE):
                    unvisited += (y for y in self._links(name, x) if type(y[1]) not in _ATOMS)

    # What is put back

    def _save(self, name: str, x: Any) -> None:
        undo = self._undo.append
        if self._has_fields(x):
            undo(partial(_restore_fields, x, _fields(x)))
            if type(x).__dictoffset__ and not isinstance(x, type):  # this runs first
                undo(partial(_restore_items, vars(x), _items(vars(x))))
        if isinstance(x, np.ndarray):
            if x.flags.writeable:
                undo(partial(_restore_array, x.view(np.ndarray), _copy(name, np.asarray(x), {})))
        elif isinstance(x, dict | list | set | deque | bytearray):
            undo(partial(_restore_items, x, _items(x)))
        elif isinstance(x, array):
            undo(partial(x.__setitem__, slice(None), x[:]))
        elif self._is_given_module(x):
            for key, item in vars(x).items():
                undo(partial(_restore_variable, vars(x), key, item))
        elif type(x) is FunctionType and self._is_users(x):
            for space, key in self._globals_of(x):
                undo(partial(_restore_variable, space, key, space.get(key, ABSENT)))
        elif isinstance(x, np.random.BitGenerator | Generator):
            undo(partial(setattr, x, "state", x.state))
        elif isinstance(x, np.random.RandomState):
            undo(partial(x.set_state, x.get_state(legacy=False)))
        elif type(x) is random.Random:
            undo(partial(x.setstate, x.getstate()))
        elif library_of(x) == "pandas" and not type(x).__name__.endswith("Index"):
            self._frames.append(x)
        elif not isinstance(x, _CODE) and is_on_device(x):
            raise _refusal(name, x, ": pass it as an argument")
        elif isinstance(x, Iterator) and not (isinstance(x, io.IOBase) or self._has_fields(x)):
            raise _refusal(name, x)

    # What is copied

    def _copied(self) -> list[Any]:
        memo: dict[int, Any] = {}  # tells `deepcopy` what it would get wrong
        views = defaultdict[int, list[np.ndarray]](list)
        for _, x in self._parts:
            if isinstance(x, _CODE):
                memo[id(x)] = x
            elif type(x) in ARRAYS and x.size and not x.dtype.hasobject:
                views[id(owner_of(x))].append(x)
            elif library_of(x) == "dask" and (adapter := adapter_for([x])):
                memo[id(x)] = adapter.bare(x)  # since the whole would not be computed
            elif is_on_device(x):
                memo[id(x)] = functions.astype(x, DeviceArray(x).dtype)
        for arrays in views.values():
            if len(arrays) > 1 or arrays[0].base is not None or not arrays[0].flags.writeable:
                memo.update(zip(map(id, arrays), _copied_views(arrays), strict=True))
        try:
            return copy.deepcopy([x for _, x in self._values], memo.copy())
        except Exception:
            for name, x in reversed(self._parts):  # the innermost is the cause
                _copy(name, x, memo.copy())
            raise


def _copy(name: str, x: Any, memo: dict[int, Any]) -> Any:
    try:
        return x.copy("K") if type(x) is np.ndarray else copy.deepcopy(x, memo)
    except Exception as error:
        raise _refusal(name, x) from error


def _copied_views(arrays: list[np.ndarray]) -> Iterator[np.ndarray]:
    """They keep their strides and overlap as before, since both decide what a call does."""
    if not any(x.flags.writeable for x in arrays):
        yield from (x.view() for x in arrays)
        return
    lows, highs = zip(*map(byte_bounds, arrays), strict=True)
    memory = np.empty(max(highs) - min(lows) + _ALIGNMENT, np.uint8)
    origin = min(lows) - (min(lows) - memory.ctypes.data) % _ALIGNMENT
    for x in arrays:
        made = np.ndarray(x.shape, x.dtype, memory, x.ctypes.data - origin, x.strides)
        made[...] = x
        made.flags.writeable = x.flags.writeable
        yield made.view(type(x))


# Each of these writes only what has changed, since another thread or process may be reading.


def _restore_array(x: np.ndarray, saved: np.ndarray) -> None:
    if x.tobytes() != saved.tobytes():
        x[...] = saved


def _items(x: Any) -> list[Any]:
    return [*x, *x.values()] if isinstance(x, dict) else [*x]


def _restore_items(x: Any, saved: list[Any]) -> None:
    if [*map(id, _items(x))] != [*map(id, saved)]:
        x.clear()
        if isinstance(x, dict):
            for key, item in zip(saved, saved[len(saved) // 2 :], strict=False):
                x[key] = item
        else:
            (x.update if isinstance(x, set) else x.extend)(saved)


def _restore_variable(space: dict[str, Any], name: str, saved: object) -> None:
    if saved is ABSENT:
        space.pop(name, None)
    else:
        space[name] = saved


def _restore_fields(x: object, saved: dict[str, Any]) -> None:
    now, base = _fields(x), type if isinstance(x, type) else object
    for name in now.keys() - saved.keys():
        base.__delattr__(x, name)
    for name, value in saved.items():
        if now.get(name, ABSENT) is not value:
            base.__setattr__(x, name, value)
