"""Replacement loops: their records, their entry points, and putting them into a ufunc."""

import ctypes
import importlib
import importlib.util
import os
import sys
from array import array
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from opskit.acceleration import ufunc_loop
from opskit.acceleration.selection import SPECIAL, Loop, chosen_loops, signatures, split_loops
from opskit.backends.cpu import compilation, precompile
from opskit.backends.cpu import launcher as launch
from opskit.backends.cpu.records import address_of, pool_address, record
from opskit.backends.cpu.threads import pool
from opskit.frontend import policy
from opskit.frontend.reports import ufunc_api

_GET_FP_ERRORS, _REPLACE_LOOP_BY_SIGNATURE = 28, 30  # in NumPy's ufunc C API
_RUN_LOOP = "from opskit.acceleration.ufunc_loop import run_loop as work"
_RUN_PART = "from opskit.acceleration.ufunc_loop import run_part as work"
_LEAST_PART = 2**17  # elements for a thread; fewer stay in one core's cache, and gain nothing
_PART_COST = 0.2  # about what NumPy takes for one of them, in ns
# NumPy passes a loop nothing of ours, so each needs an entry point that knows its record.
_ENTRY = """
define void @loop{number}(i64 %args, i64 %extents, i64 %steps, i64 %data) {{
  call i64 inttoptr (i64 {run} to ptr)(
    i64 %args, i64 %extents, i64 %steps, i64 %data, i64 {record}, i64 {shared})
  ret void
}}
"""


_by_record: dict[int, "Replacement"] = {}


@ctypes.CFUNCTYPE(None, ctypes.c_size_t)
def _load(address: int) -> None:
    _by_record[address].load()


@cache
def _shared_record() -> "array[int]":
    pool()  # its symbols must exist before a parallel gufunc is loaded
    maths = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
    huge, tiny = np.finfo(float).max, np.finfo(float).smallest_normal
    raising = [(1, 0), (huge, tiny), (tiny, huge), (0, 0)]  # in the order of the fault bits
    quotients = np.array([(1, 1, *pair) for pair in raising], float).view(np.int64).ravel()
    parts = compilation.entries(_RUN_PART, "parallel")
    fields = {
        launch.SERIAL: parts["serial"],
        launch.PARALLEL: parts["parallel"],
        launch.TILE: ufunc_loop.PART_TILE,
        launch.GRAIN: max(_LEAST_PART, int(pool().grain / _PART_COST)),
        ufunc_loop.POOL: pool_address(),
        ufunc_loop.GET_FLAGS: address_of(maths.fegetenv),
        ufunc_loop.SET_FLAGS: address_of(maths.fesetenv),
        ufunc_loop.TAKE_ERRORS: ufunc_api(_GET_FP_ERRORS),
        ufunc_loop.MOVER_ADDRESS: compilation.mover(),
        ufunc_loop.LOAD: address_of(_load),
    }
    return record(fields, ufunc_loop.QUOTIENTS, quotients)


def allow_threads(limit: int) -> None:
    _shared_record()[ufunc_loop.LIMIT] = limit


class Replacement:
    """One loop of one ufunc. Neither it nor its code is ever freed: a thread may be inside."""

    def __init__(
        self, ufunc: np.ufunc, signature: tuple[int, ...], loop: Loop, code: bytes | None
    ) -> None:
        self._ufunc, self._signature = ufunc, (ctypes.c_int * len(signature))(*signature)
        self.entry = 0
        fields = {
            ufunc_loop.INPUTS: ufunc.nin,
            ufunc_loop.OPERANDS: ufunc.nargs,
            ufunc_loop.LEAST: sys.maxsize,
            ufunc_loop.INEXACT: loop.inexact,
            ufunc_loop.SHORTCUT: loop.shortcut,
        }
        if loop.source:
            self._code = code or compilation.machine_code(loop.source, "parallel")
            worthwhile = int(policy.LEAST_WORK_IN_A_LOOP / loop.cost)
            fields[ufunc_loop.LEAST] = 1 if loop.inexact else worthwhile
            fields[launch.GRAIN] = max(loop.tile, int(pool().grain / loop.cost))
            fields[launch.TILE] = loop.tile
        sizes = [np.dtype(code).itemsize for code in loop.codes.replace("->", "")]
        self.record = record(fields, ufunc_loop.ITEMSIZES, sizes)
        _by_record[address_of(self.record)] = self

    def load(self) -> None:
        gufunc = compilation.load(self._code)
        self.record[launch.PARALLEL] = gufunc["parallel"]
        self.record[launch.SERIAL] = gufunc["serial"]  # last: other threads go by it

    def install(self) -> None:
        self._swap(self.entry, address_of(self.record) + 8 * ufunc_loop.ORIGINAL)

    def remove(self) -> None:
        self._swap(self.record[ufunc_loop.ORIGINAL], ctypes.byref(ctypes.c_void_p()))

    def _swap(self, loop: int, previous: Any) -> None:
        if _replace_loop()(self._ufunc, loop, self._signature, previous) != 0:
            raise RuntimeError(f"NumPy would not replace a loop of {self._ufunc.__name__}")


@cache
def _replace_loop() -> Any:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, *[ctypes.c_void_p] * 3)
    return prototype(ufunc_api(_REPLACE_LOOP_BY_SIGNATURE))


def _ufunc_of(loop: Loop) -> Any:
    if loop.name not in SPECIAL:
        return getattr(importlib.import_module("numpy._core.umath"), loop.name)
    has_scipy = importlib.util.find_spec("scipy")
    return has_scipy and getattr(importlib.import_module("scipy.special"), loop.name)


def compile_helpers() -> int:
    """The code that all loops share; returns the address of `run_loop`."""
    _shared_record()
    return compilation.function(_RUN_LOOP)


@cache
def replacements(inexact: bool) -> list[Replacement]:
    """Those for the inexact operators, or those for the exact ones."""
    loops = [loop for loop in chosen_loops() + split_loops() if loop.inexact == inexact]
    compiled = precompile.compile_ahead(loop.source for loop in loops if loop.source)
    made = [
        Replacement(ufunc, signature, loop, compiled.get(loop.source))
        for loop in loops
        if isinstance(ufunc := _ufunc_of(loop), np.ufunc)
        for signature in signatures(ufunc, loop.codes)
    ]
    run, shared = compile_helpers(), address_of(_shared_record())
    entries = (
        _ENTRY.format(number=number, run=run, record=address_of(each.record), shared=shared)
        for number, each in enumerate(made)
    )
    engine = compilation.new_engine(llvm.parse_assembly("".join(entries)))
    engine.finalize_object()
    for number, each in enumerate(made):
        each.entry = engine.get_function_address(f"loop{number}")
    return made
