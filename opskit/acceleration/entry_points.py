"""The functions that NumPy calls in place of its own loops. Making them needs no Numba.

NumPy passes a loop nothing of ours, so each has an entry point that knows its record. That calls
`run_loop`, which names the field of the record that it lacks, if any. Python then compiles that
part. If it cannot, as within a compilation, NumPy's own loop runs.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence

from opskit.acceleration.ufunc_loop import LEAST, ORIGINAL, RUN_LOOP
from opskit.backends.cpu.compilation import link
from opskit.backends.cpu.launcher import address_of, c_function
from opskit.internals.cpython_objects import immortal

_ARGUMENTS = "ptr %args, ptr %extents, ptr %steps, ptr %data"
_ENTRY = """
define void @loop{number}({arguments}) {{
  tail call void @enter({arguments}, ptr inttoptr (i64 {record} to ptr))
  ret void
}}
"""
_SHARED = """
@two_integers = constant [3 x i8] c"nn\\00"

define void @enter({arguments}, ptr %record) {{
start:
  %count = load i64, ptr %extents
  %least_at = getelementptr i64, ptr %record, i64 {least}
  %least = load i64, ptr %least_at
  %is_short = icmp slt i64 %count, %least
  br i1 %is_short, label %numpy, label %try
try:
  %run_at = getelementptr i64, ptr %record, i64 {run_loop}
  %run = load ptr, ptr %run_at
  %can_run = icmp ne ptr %run, null
  br i1 %can_run, label %ours, label %compile
ours:
  %lacking = call i64 %run({arguments}, ptr %record)
  %is_done = icmp eq i64 %lacking, 0
  br i1 %is_done, label %done, label %compile
compile:
  %field = phi i64 [{run_loop}, %try], [%lacking, %ours]
  call void @fill(ptr %record, i64 %field)
  %field_at = getelementptr i64, ptr %record, i64 %field
  %filled = load i64, ptr %field_at
  %is_filled = icmp ne i64 %filled, 0
  br i1 %is_filled, label %try, label %numpy
numpy:
  %original_at = getelementptr i64, ptr %record, i64 {original}
  %original = load ptr, ptr %original_at
  tail call void %original({arguments})
  br label %done
done:
  ret void
}}

; Python clears the flags that NumPy has gathered so far. A loop cannot raise, so a Ctrl-C is
; signalled again, and arrives once the ufunc returns.
define void @fill(ptr %record, i64 %field) noinline {{
  %flags = alloca [16 x i64]
  call i32 {fegetenv}(ptr %flags)
  %gil = call i32 {PyGILState_Ensure}()
  %none = call ptr (ptr, ptr, ...) {PyObject_CallFunction}(
    ptr {fill}, ptr @two_integers, ptr %record, i64 %field)
  call void {Py_DecRef}(ptr %none)
  %is_interrupt = call i32 {PyErr_ExceptionMatches}(ptr {interrupt})
  call void {PyErr_Clear}()
  call void {PyGILState_Release}(i32 %gil)
  call i32 {fesetenv}(ptr %flags)
  %is_calm = icmp eq i32 %is_interrupt, 0
  br i1 %is_calm, label %done, label %signal
signal:
  call void {PyErr_SetInterrupt}()
  br label %done
done:
  ret void
}}
"""
_PYTHON_API = """
    PyGILState_Ensure PyGILState_Release PyObject_CallFunction Py_DecRef PyErr_ExceptionMatches
    PyErr_Clear PyErr_SetInterrupt
"""


def entry_points(records: Sequence[int], fill: Callable[[int, int], None]) -> list[int]:
    """One for the address of each record. They call `fill(record, field)` while that exists."""
    addresses = {name: address_of(ctypes.pythonapi[name]) for name in _PYTHON_API.split()}
    addresses |= {name: c_function(name) for name in ("fegetenv", "fesetenv")}
    addresses |= {"fill": id(immortal(weakref.proxy(fill))), "interrupt": id(KeyboardInterrupt)}
    pointers = {name: f"inttoptr (i64 {address} to ptr)" for name, address in addresses.items()}
    fields = {"least": LEAST, "run_loop": RUN_LOOP, "original": ORIGINAL}
    assembly = _SHARED.format(arguments=_ARGUMENTS, **fields, **pointers) + "".join(
        _ENTRY.format(number=number, arguments=_ARGUMENTS, record=record)
        for number, record in enumerate(records)
    )
    engine = link(assembly)
    return [engine.get_function_address(f"loop{number}") for number in range(len(records))]
