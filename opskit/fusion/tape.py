"""The steps that have been recorded and not yet run, and the memory that they read and write."""

from collections.abc import Iterable
from typing import Any
from weakref import ref

import numpy as np

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.elementwise import copy_on_device
from opskit.fusion import program
from opskit.fusion.arrays import Lazy, overlap
from opskit.fusion.forms import Form, form_of, fresh_form
from opskit.fusion.steps import Step
from opskit.fusion.structure import SILENT, ErrorFlags
from opskit.runtime.descriptor import address
from opskit.runtime.options import DEFAULTS

View = tuple[int, Form]  # an address and a form name an array's elements


def _private(array: Any) -> Any:
    """A view whose shape nobody can change."""
    return array if type(array) is DeviceArray else array.view(np.ndarray)


class Tape:
    """Values by position. A view that is stored into overlaps no other view of the tape."""

    def __init__(self) -> None:
        self.structure: list[Any] = []
        self.arrays: list[Any] = []  # of the values that lie in memory
        self.origins: dict[int, tuple[Any, ...]] = {}  # what each checked step reports with
        self.holders: list[ref[Lazy]] = []
        self.views: dict[View, int] = {}  # the position of each view's latest value
        self.stores: dict[View, Any] = {}
        self.memory: list[Any] = []  # the array of each view
        self.kept: set[int] = set()  # computed into memory even if no tracer waits for them
        self._staged: list[tuple[int, Any]] = []
        self.steps, self.may_raise, self.options = 0, False, DEFAULTS

    def position_of(self, array: Any, form: Form) -> int:
        """Of the latest value of an array, which is added if it is new."""
        view = address(array.layout if form.on_device else array), form
        position = self.views.get(view)
        if position is None:
            position = self.views[view] = len(self.arrays)
            array = _private(array)
            self.structure.append(form)
            self.arrays.append(array)
            self.memory.append(array)
        return position

    def add_step(self, step: Step, checks: int, operands: list[int]) -> int:
        position = len(self.arrays)
        self.structure.append((step, checks, *operands))
        self.arrays.append(None)
        if len(step.results) == 2:
            self.structure.append(None)
            self.arrays.append(None)
        self.steps += 1
        return position

    def add_store(self, array: Any, view: View, position: int) -> bool:
        """Returns false if the value needs a temporary. The tape must then run at once."""
        array, is_known = _private(array), view in self.views
        if view in self.stores or sum(overlap(array, x) for x in self.memory) <= is_known:
            self.memory += [array] * (not is_known)
            self.views[view], self.stores[view] = position, array
            return True
        step, *rest = self.structure[position]
        dense = fresh_form(array.dtype.newbyteorder("="), view[1])
        self.structure[position] = (step.into(dense), *rest)
        self.kept.add(position)
        self._staged.append((position, array))
        return False

    def will_write(self, array: Any) -> bool:
        return any(overlap(array, target) for target in self.stores.values())

    def run(self) -> tuple[ErrorFlags, Any]:
        """Store, and fill the tracers that still wait. Returns the error flags and the kernels."""
        arrays, errors = self.arrays, ErrorFlags()
        live = {x._position: x for weak in self.holders if (x := weak()) is not None}
        for tracer in live.values():  # should this fail, they must not point into another tape
            del tracer._value, tracer._position
        stored = []
        for view, array in self.stores.items():
            stored.append(self.views[view])
            arrays[stored[-1]] = array
        kept = tuple(sorted(self.kept.union(live)))
        kernels = program.kernels_for(tuple(self.structure), kept, tuple(stored), self.options)
        for kernel in kernels:
            kernel.run(arrays, errors)
        for position, array in self._staged:
            if type(array) is DeviceArray:
                copy_on_device(arrays[position], array, self.options)
            else:
                np.copyto(array, arrays[position])
        for position, tracer in live.items():
            array = arrays[position]
            tracer._value, tracer._form, tracer._position = array, form_of(array), None
        return errors, kernels

    def check(self) -> tuple[ErrorFlags, Any]:
        """Find the floating-point errors, and leave the steps pending."""
        errors = ErrorFlags()
        kernels = program.kernels_for(tuple(self.structure), (), (), self.options)
        for kernel in kernels:
            kernel.run(self.arrays, errors)
        self.silence(self.origins)
        self.may_raise = False
        return errors, kernels

    def silence(self, positions: Iterable[int]) -> None:
        """These steps have been computed, and are not to report when they are computed again."""
        for position in positions:
            step, _, *operands = self.structure[position]
            self.structure[position] = (step, SILENT, *operands)
