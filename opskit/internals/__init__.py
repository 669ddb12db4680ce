"""Every private API that opskit depends on, a module for each owner, with its reason and its check.

A release of Python, NumPy or Numba may change any of them. The result must then be a clear error.
"""

import _signal
import platform
import signal
import sys
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from types import FrameType, ModuleType
from typing import Any

_SIGNALS = range(1, min(signal.NSIG, 32))  # those with names


_latest: tuple[tuple[Any, ...], dict[int, Callable[..., object]]] = (), {}


def _in_python(handlers: tuple[Any, ...]) -> dict[int, Callable[..., object]]:
    """By their signals' numbers. A loop that writes in place asks in every round."""
    global _latest
    if (known := _latest)[0] != handlers:
        known = _latest = handlers, {at: x for at, x in enumerate(handlers, 1) if callable(x)}
    return known[1]


class HeldSignals:
    """Holds Ctrl-C and its kin back until the block ends, or until it calls `deliver`.

    Raised just anywhere, KeyboardInterrupt is dropped by a callback of LLVM's or by a finaliser, or
    it leaves Numba half imported. `signal`'s own functions take ten times as long as `_signal`'s.
    """

    def __enter__(self) -> "HeldSignals":
        self._held: list[tuple[int, FrameType | None]] = []
        self._handlers = _in_python((*map(_signal.getsignal, _SIGNALS),))
        try:
            for number in self._handlers:
                _signal.signal(number, self._hold)
        except ValueError:  # only the main thread has handlers
            self._handlers = {}
        return self

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._held.append((number, frame))

    def deliver(self) -> None:
        while self._held:
            number, frame = self._held.pop()
            self._handlers[number](number, frame)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        if self._held:
            self.deliver()


def _import(name: str) -> ModuleType:
    if name in sys.modules:
        return import_module(name)
    with HeldSignals():
        return import_module(name)


class LazyModule:
    """A module that is imported when one of its attributes is first read."""

    __slots__ = "__dict__", "_name"

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_") and attribute != "__version__":  # a debugger's questions
            raise AttributeError(attribute)
        self.__dict__ = vars(module := _import(self._name))  # so later reads do not come here
        return getattr(module, attribute)


class UnsupportedError(RuntimeError):
    """A private API has failed its check."""


def unsupported(package: str, change: str) -> UnsupportedError:
    version = getattr(sys.modules.get(package), "__version__", "")
    return UnsupportedError(
        f"opskit does not support {package} {version} on Python {platform.python_version()}, "
        f"because {change}: upgrade opskit, or install an earlier {package}"
    )


def private(module: str, path: str) -> Any:
    """The attribute at a dotted `path` in a module that its owner is free to change."""
    package = module.partition(".")[0]
    _import(package)  # whose absence is another matter
    try:
        return attrgetter(path)(_import(module))
    except (AttributeError, ImportError) as error:
        raise unsupported(package, f"it has no {module}.{path}") from error
