"""Looks at how launches are shared among threads."""

import ctypes
import threading
import time
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import pytest

from opskit.acceleration.replacements import replacements
from opskit.acceleration.ufunc_loop import ORIGINAL
from opskit.backends.cpu import launcher, scheduler
from opskit.backends.cpu.threads import pool, pool_record
from opskit.internals.numba_internals import numba
from opskit.runtime.plan_cache import plans
from opskit.trace import tree

Loop = ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_int64)] * 4)


class Part(NamedTuple):
    on_caller: bool
    address: int
    count: int


def forget_losses():
    pool_record[scheduler.CEILING] = pool_record[scheduler.CREDIT] = 0


@contextmanager
def spying_on(ufunc, delay=lambda part: 0):
    """The parts that NumPy's loops are called for, within `accelerate`. Each waits for `delay`."""
    if pool().size() < 2:
        pytest.skip("needs two threads")
    caller, parts = threading.get_ident(), []
    records = [
        each.record for x in (False, True) for each in replacements(x) if each._ufunc is ufunc
    ]
    originals = [record[ORIGINAL] for record in records]

    def spy_for(original):
        def spy(args, extents, steps, data):
            parts.append(part := Part(threading.get_ident() == caller, args[0], extents[0]))
            time.sleep(delay(part))
            Loop(original)(args, extents, steps, data)

        return Loop(spy)

    spies = list(map(spy_for, originals))
    for record, spy in zip(records, spies, strict=True):
        record[ORIGINAL] = launcher.address_of(spy)
    forget_losses()
    try:
        yield parts
    finally:
        for record, original in zip(records, originals, strict=True):
            record[ORIGINAL] = original
        forget_losses()


class Machine:
    """Its clock stands still, but for `work` ns a launch. It notes the last launch's shape."""

    now, work, threads, tiles = 10**9, 0, 0, 0

    def wait_out_the_pause(self):
        self.now = pool_record[scheduler.RESUME_AT]


@contextmanager
def simulating(cores, has_standby=False):
    """The real scheduler on a `Machine` of so many cores, whose items run in turn."""
    real, machine, word = pool(), Machine(), ctypes.c_int64
    launcher._pool_address(), launcher._connect_pool()
    Function = ctypes.CFUNCTYPE(word, word, word)
    real_claim, mask, before = Function(pool_record[scheduler.CLAIM]), real.size(), pool_record[:]

    def clock(stamp, _):
        (word * 2).from_address(stamp)[:] = divmod(round(machine.now), 10**9)
        return 1

    def claim(team, item):
        fields, run = (word * 8).from_address(team), real_claim(team, item)
        machine.threads, machine.tiles = fields[scheduler.THREADS], fields[scheduler.TILES]
        machine.now += machine.work if run == 0 else 0
        return run

    fakes = {scheduler.CLOCK: Function(clock), scheduler.CLAIM: Function(claim)}
    fakes[scheduler.GET_THREADS] = fakes[scheduler.SET_THREADS] = Function(lambda *_: cores)
    numba.set_num_threads(1)
    try:
        with (
            patch.object(real, "size", lambda: cores),
            patch("opskit.runtime.options._CORES", cores),
            patch.dict(plans, clear=True),
            patch.dict(tree.ROOT.edges, clear=True),
        ):
            for at, fake in fakes.items():
                pool_record[at] = launcher.address_of(fake)
            pool_record[scheduler.POOL_LIMIT] = cores
            pool_record[scheduler.RUN_THREAD] = 0
            pool_record[scheduler.STANDBY] *= has_standby
            forget_losses()
            yield machine
    finally:
        for at, value in enumerate(before):
            pool_record[at] = value
        numba.set_num_threads(mask)
