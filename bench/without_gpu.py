"""What calls on the GPU cost, as far as that can be told without one.

    python -m bench.without_gpu

Kernels are assembled for an H100 and read, not timed. The host is timed over a driver whose
functions return at once. It needs Linux, `cc`, and the `cuda` and `bench` extras.
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import opskit
from bench.machine_code import cost_of, disassemble
from bench.results import print_columns
from opskit.cli.timing import best_times

SIDE = 4096
H100 = 9, 0
Call = Callable[[], Any]


class InstantDriver:
    """A process has one libcuda for life, so this must come before numba-cuda is imported."""

    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "libcuda.so.1")
            source = Path(__file__).with_name("instant_driver.c")
            flags = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
            subprocess.run(["cc", *flags, source, "-o", library], check=True)
            self._library = ctypes.CDLL(library)

    def read(self, counter: str) -> int:
        return ctypes.c_long.in_dll(self._library, counter).value

    def counts(self, call: Call) -> list[int]:
        """The driver's calls, launches and waits, once nothing is left to set up."""
        found = []
        for _ in range(4):  # Numba frees its arrays in batches, now and then
            before = list(map(self.read, names := ("calls", "launches", "waits")))
            call()
            found.append([self.read(x) - count for x, count in zip(names, before, strict=True)])
        return min(found)

    def first_kernel(self, call: Call) -> tuple[str, int]:
        """Its source, and its number of threads."""
        from opskit.backends.cuda.driver import THREADS, Stream

        with patch.object(Stream, "launch", autospec=True, side_effect=Stream.launch) as launch:
            call()
        _, source, prefixes, *_ = launch.call_args_list[0].args
        return source, THREADS * prefixes[0][0]


def empty(*shape: int) -> Any:
    """One of Numba's device arrays."""
    from numba import cuda

    return cuda.device_array(shape, np.float32)


@opskit.fuse
def formula(a: Any, b: Any) -> Any:
    return (2 * a + 3 * b) / (a * b + 4.1)


@opskit.fuse
def formula_into(out: Any, a: Any, b: Any) -> None:
    out[:] = (2 * a + 3 * b) / (a * b + 4.1)


@opskit.fuse
def stencil(u: Any) -> Any:
    return (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * 0.25


def main() -> None:
    driver = InstantDriver()
    from opskit.backends.cuda.compilation import assemble, ptx_of

    a, b, out, grid = (empty(side, side) for side in (SIDE, SIDE, SIDE, SIDE + 2))
    calls = {
        "add, with out=": partial(opskit.add, a, b, out=out),
        "add": partial(opskit.add, a, b),
        "a fused formula, into an array": partial(formula_into, out, a, b),
        "a fused formula": partial(formula, a, b),
        "a matrix plus a row": partial(opskit.add, a, empty(SIDE), out=out),
        "a four-point stencil": partial(stencil, grid),
        "sum": partial(opskit.sum, a),
        "max": partial(opskit.max, a),
        "softmax along rows": partial(opskit.special.softmax, a, axis=1),
        "std": partial(opskit.std, a),
        "Numba's allocation alone": partial(empty, SIDE, SIDE),
    }
    counts = {name: driver.counts(call) for name, call in calls.items()}
    rows, seconds = [], best_times(calls, 0.005, rounds=100)
    for name, call in calls.items():
        total, launches, waits = counts[name]
        row = {"Call": name}
        if launches == 1 or name in ("sum", "max"):
            source, threads = driver.first_kernel(call)
            text = disassemble(assemble(ptx_of(source), H100))
            cost = cost_of(text, SIDE**2 / threads, name in ("sum", "max"))
            row["Instructions an element"] = f"{cost.instructions:.1f}"
            row["Divides"] = "yes" if cost.divides else "no"
            row["Loads in flight"], row["Registers"] = str(cost.in_flight), str(cost.registers)
        row |= {"Launches": str(launches), "Waits": str(waits), "Driver calls": str(total)}
        rows.append(row | {"Host": f"{seconds[name] * 1e6:.0f} µs"})
    print(f"float32, {SIDE} x {SIDE}. Read from machine code for sm_90, and not timed on a GPU.\n")
    print_columns(rows)


if __name__ == "__main__":
    main()
