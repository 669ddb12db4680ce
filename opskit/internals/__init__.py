"""Every private API that opskit depends on, a module for each owner, with its reason and its check.

A release of Python, NumPy or Numba may change any of them. The result must then be a clear error.
"""

import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter
from types import FrameType, ModuleType
from typing import Any


@contextmanager
def deferring_interrupts() -> Iterator[Callable[[], None]]:
    """Hold a Ctrl-C back until the block ends, or until it calls the function that it is given.

    Raised just anywhere, KeyboardInterrupt is dropped by a callback of LLVM's or by a finaliser, or
    it leaves Numba half imported.
    """
    handler, held = signal.getsignal(signal.SIGINT), list[FrameType | None]()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield lambda: None
        return

    def deliver() -> None:
        while held:
            handler(signal.SIGINT, held.pop())

    signal.signal(signal.SIGINT, lambda _, frame: held.append(frame))
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver()


def _import(name: str) -> ModuleType:
    if name in sys.modules:
        return import_module(name)
    with deferring_interrupts():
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
