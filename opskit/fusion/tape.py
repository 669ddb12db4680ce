"""The steps that have been recorded and not yet run, and the memory that they read and write."""

from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from opskit.frontend.options import DEFAULTS
from opskit.fusion.forms import Form, form
from opskit.fusion.sites import Setting, Site
from opskit.fusion.steps import Step
from opskit.targets.descriptor import OVERLAP_EFFORT

Structure = tuple[Any, ...]
View = tuple[int, Form]  # an address and a form name an array's elements

SILENT, FAULTS, UNDERFLOW = range(3)  # how closely a step is watched


class Lazy:
    """The state of a stand-in: an array, or else the form of the value at a tape's position."""

    __slots__ = ("__weakref__", "_position", "_recording", "_value")
    _position: Any
    _recording: Any
    _value: Any


class Origin(NamedTuple):
    """What a watched step needs in order to report."""

    site: Site
    setting: Setting
    is_punctual: bool  # it runs before its function goes on


def overlap(one: np.ndarray, other: np.ndarray) -> bool:
    return np.may_share_memory(one, other, max_work=OVERLAP_EFFORT)


class Tape:
    """Values by position. A view that is stored into overlaps no other view of the tape."""

    def __init__(self) -> None:
        self.structure: list[Any] = []
        self.arrays: list[Any] = []  # of the values that are read from memory
        self.origins: dict[int, Origin] = {}
        self.holders: list[ref[Lazy]] = []
        self.views: dict[View, int] = {}  # the position of each view's latest value
        self.stores: dict[View, np.ndarray] = {}
        self.kept: set[int] = set()  # to be computed once, and not for each element of a broadcast
        self.staged: list[tuple[int, np.ndarray]] = []  # stores that wait until all else has run
        self.memory: list[np.ndarray] = []
        self.steps = 0
        self.may_raise = False
        self.options = DEFAULTS

    def add_scalar(self, scalar: np.ndarray) -> int:
        self.structure.append(form(scalar.dtype, (), ()))
        self.arrays.append(scalar)
        return len(self.arrays) - 1

    def add_array(self, array: np.ndarray, view: View) -> int:
        position = self.views[view] = len(self.arrays)
        array = array.view(np.ndarray)  # whose shape nobody can change
        self.structure.append(view[1])
        self.arrays.append(array)
        self.memory.append(array)
        return position

    def add_step(self, step: Step, watch: int, operands: list[int]) -> int:
        position = len(self.arrays)
        self.structure.append((step, watch, *operands))
        self.arrays.append(None)
        if len(step.results) == 2:
            self.structure.append(None)
            self.arrays.append(None)
        self.steps += 1
        return position

    def add_store(self, array: np.ndarray, view: View, position: int) -> None:
        array = array.view(np.ndarray)
        if view not in self.views:
            self.memory.append(array)
        self.views[view], self.stores[view] = position, array

    def will_write(self, array: np.ndarray) -> bool:
        return any(overlap(array, target) for target in self.stores.values())

    def entangles(self, array: np.ndarray, view: View) -> bool:
        """Whether `array` shares memory with a view of the tape other than itself."""
        return sum(overlap(array, other) for other in self.memory) > (view in self.views)

    def live(self) -> list[Lazy]:
        """The stand-ins that still wait for their values."""
        return [holder for weak in self.holders if (holder := weak()) is not None]
