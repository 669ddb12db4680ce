"""Looks at how `accelerate` shares one of NumPy's own loops among threads."""

import ctypes
import threading
import time
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from opskit.acceleration.replacements import replacements
from opskit.acceleration.ufunc_loop import ORIGINAL
from opskit.backends.cpu import launcher, scheduler
from opskit.backends.cpu.threads import pool

Loop = ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_int64)] * 4)


class Part(NamedTuple):
    on_caller: bool
    address: int
    count: int


def forget_losses():
    launcher._pool_record[scheduler.RESUME_AT] = launcher._pool_record[scheduler.CREDIT] = 0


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
