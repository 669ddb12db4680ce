"""Graph breaks: the places where a function stops being one kernel, and who is told of them."""

import linecache
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from opskit.fusion.call_sites import CallSite
from opskit.fusion.tracer import ARRAYS, Tracer


class FusionError(RuntimeError):
    """A function that was fused with `strict=True` has a graph break."""


@dataclass(frozen=True)
class Break:
    cause: str
    file: str
    line: int

    @property
    def text(self) -> str:
        """The source line."""
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.cause}, at {self.file}:{self.line}" + f": {self.text}" * bool(self.text)


def _owner(x: Any) -> Any:
    """The array of which `x` is a view, or else `x`."""
    while type(x) in ARRAYS and type(x.base) in ARRAYS:
        x = x.base
    return getattr(x, "original", x) if type(x).__name__ == "DeviceArray" else x


class Observer:
    """Notes a call's kernels and graph breaks, and how many elements went through each."""

    def __init__(self) -> None:
        self.events: list[Any] = []
        self.fused_elements = self.unfused_elements = 0
        self.why_not = ""  # the first reason why an operation was not even a candidate
        self._pause: tuple[str, CallSite, bool] | None = None
        self._derived: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def mark_derived(self, x: Any) -> None:
        """`x` is an argument of the function, or was computed from one."""
        owner = _owner(x)
        self._derived[id(owner)] = owner

    def is_derived(self, x: Any) -> bool:
        return x.is_derived if type(x) is Tracer else id(_owner(x)) in self._derived

    def on_kernels(self, kernels: Iterable[Any]) -> None:
        self.events += kernels

    def on_break(self, cause: str, at: CallSite, is_derived: bool, arrays: Sequence[Any]) -> None:
        """An operation on `arrays` runs by itself, or with none, the pending steps run early."""
        self.events.append(Break(cause, at.file, at.line))
        sizes = (getattr(x, "size", 0) for x in arrays)
        self.unfused_elements += max((size for size in sizes if type(size) is int), default=0)

    def on_pause(self, cause: str, at: CallSite, is_derived: bool) -> None:
        """It is a graph break only if it does not close the function."""
        if not self._pause or (is_derived and not self._pause[2]):
            self._pause = cause, at, is_derived

    def on_step(self, size: int) -> None:
        pause, self._pause = self._pause, None
        self.fused_elements += size
        if pause:
            self.on_break(*pause, [])


class Strict(Observer):
    """Refuses a graph break in what is computed from the function's arguments."""

    error: FusionError | None = None

    def on_kernels(self, kernels: Iterable[Any]) -> None:
        pass

    def on_break(self, cause: str, at: CallSite, is_derived: bool, arrays: Sequence[Any]) -> None:
        if is_derived and not self.error:
            self.error = FusionError(f"graph break: {Break(cause, at.file, at.line)}")
            raise self.error
