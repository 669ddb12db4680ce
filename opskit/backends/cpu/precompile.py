"""Compiles many kernels into the cache, in a process for each core, with a progress bar."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from opskit.backends.cpu import compilation
from opskit.backends.cpu.threads import pool

BAR = 30
REPLY = "opskit has compiled"  # whatever else a worker's libraries print is passed over
KERNELS_PER_PROCESS = 6  # fewer do not repay starting one


def _show(done: int, total: int) -> None:
    """On a terminal the bar is redrawn; in a log it takes ten lines."""
    if sys.stderr.isatty() or 10 * done // total != 10 * (done - 1) // total:
        bar = f"opskit: compiling [{'#' * (BAR * done // total):<{BAR}}] {done}/{total}"
        end = "\r" if sys.stderr.isatty() and done < total else "\n"
        print(bar, end=end, file=sys.stderr, flush=True)


def _start_worker() -> "subprocess.Popen[str]":
    # Not multiprocessing: it would import the user's script again, or fix the start method.
    paths = os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        env={**os.environ, "PYTHONPATH": paths},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def compile_ahead(kernels: Iterable[tuple[str, compilation.Target]]) -> int:
    """Compile each source that the cache lacks, for its target. Returns how many there were."""
    parts = (part for kernel in kernels for part in compilation.parts_of(*kernel).items())
    missing = [each for each in dict.fromkeys(parts) if not compilation.is_cached(*each)]
    own = threading.local()

    def delegate(kernel: tuple[str, compilation.Target]) -> None:
        if not hasattr(own, "worker"):
            own.worker = workers.enter_context(_start_worker())
        print(json.dumps(kernel), file=own.worker.stdin, flush=True)
        if not any(REPLY in line for line in own.worker.stdout):
            raise RuntimeError("a process that compiles kernels for opskit has died")

    count = min(pool().size(), 1 + len(missing) // KERNELS_PER_PROCESS)
    with ExitStack() as workers, ThreadPoolExecutor(count) as threads:
        for done, _ in enumerate(threads.map(delegate, missing), 1):
            _show(done, len(missing))
    return len(missing)


if __name__ == "__main__":
    pool()
    for line in sys.stdin:
        compilation.prepare([json.loads(line)])
        print(REPLY, flush=True)
