"""Gufuncs that share whole units of work among threads, such as blocks of rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from opskit.backends import memory
from opskit.backends.cpu import scheduler
from opskit.backends.cpu.codegen import in_runs
from opskit.backends.cpu.elementwise import OnCpu
from opskit.backends.cpu.launcher import Gufunc, bound, record
from opskit.ir.loops import Nest
from opskit.ir.source import HEADER, Writer
from opskit.runtime.descriptor import address
from opskit.runtime.descriptor_fields import SHARE, SIZE, SLOTS, SPAN
from opskit.runtime.elementwise import Description
from opskit.runtime.options import Options


def unit_nest() -> Nest:
    return in_runs(Nest.over("unit", "size"), "unit")


@contextmanager
def for_each_unit(out: Writer) -> Iterator[None]:
    """Starts a gufunc. What the block writes is the work of one `unit`."""
    out.name(scheduler.next_run)
    with out.block(HEADER):
        out.line(f"plan = {out.call(memory.address_of, 'descriptor')}")
        out.line(f"size, share = {out.call(memory.field, 'plan', SIZE)}, field(plan, {SHARE})")
        with out.loops(unit_nest().without("item")):
            yield


@dataclass
class Routine(OnCpu):
    """Such a gufunc for `size` elements, each of which takes it about `cost` ns."""

    source: str
    size: int
    cost: float
    options: Options
    max_threads: int = 2**12
    _launch: tuple[Gufunc, Callable[..., bytes]] | None = None

    @property
    def threads(self) -> int:
        """Each may have a table of its own to be merged, so it must repay even a slow start."""
        threads = min(super().threads, self.max_threads)
        if self.is_paced:
            threads = min(threads, int(self.size * self.cost / scheduler.SLEEPING_WORK) or 1)
        return threads

    def describe(self) -> Description:
        return self._describe(unit_nest(), self.source)

    def run(self, units: int, threads: int, *arguments: int | np.ndarray) -> int:
        """Returns the error flags. `arguments` follow the header, an array by its address."""
        numbers = [address(x) if isinstance(x, np.ndarray) else x for x in arguments]
        fields = record({SIZE: units, SPAN: 1}, SLOTS, [*numbers, 0])
        if not self._launch:
            gufunc = self.gufunc(self.source, len(fields) - 1, 1, units)
            self._launch = gufunc, bound(gufunc)
        self._launch[0].set_limit(threads)
        return int.from_bytes(self._launch[1](fields))
