"""Graph breaks: the places where a function stops being one kernel, and who is told of them."""

import linecache
from dataclasses import dataclass
from typing import Any

from opskit.fusion.call_sites import CallSite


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


class Observer:
    """Notes a call's kernels and graph breaks."""

    def __init__(self) -> None:
        self.events: list[Any] = []
        self._reduction: tuple[str, CallSite] | None = None

    def on_break(self, cause: str, call_site: CallSite) -> None:
        self.events.append(Break(cause, call_site.file, call_site.line))

    def on_reduction(self, name: str, call_site: CallSite) -> None:
        """It is a graph break only if it does not close the function."""
        self._reduction = self._reduction or (f"{name} is needed before later steps", call_site)

    def on_step(self) -> None:
        reduction, self._reduction = self._reduction, None
        if reduction:
            self.on_break(*reduction)


class Strict(Observer):
    def on_break(self, cause: str, call_site: CallSite) -> None:
        raise FusionError(f"graph break: {Break(cause, call_site.file, call_site.line)}")
