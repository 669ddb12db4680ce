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
REPLY = "machine code:"  # whatever else a worker's libraries print is passed over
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


def compile_ahead(sources: Iterable[str]) -> dict[str, bytes]:
    """Compile the parallel form of each source that the cache lacks.

    The code is also returned, since the cache may not be writable.
    """
    missing = [
        each for each in dict.fromkeys(sources) if not compilation.is_cached(each, "parallel")
    ]
    own = threading.local()

    def delegate(source: str) -> bytes:
        if not hasattr(own, "worker"):
            own.worker = workers.enter_context(_start_worker())
        print(json.dumps(source), file=own.worker.stdin, flush=True)
        for line in own.worker.stdout:
            if REPLY in line:
                return bytes.fromhex(line.partition(REPLY)[2])
        raise RuntimeError("a process that compiles kernels for opskit has died")

    count = min(pool().size(), 1 + len(missing) // KERNELS_PER_PROCESS)
    compiled = {}
    with ExitStack() as workers, ThreadPoolExecutor(count) as threads:
        for source, code in zip(missing, threads.map(delegate, missing), strict=True):
            compiled[source] = code
            _show(len(compiled), len(missing))
    return compiled


if __name__ == "__main__":
    pool()
    for line in sys.stdin:
        print(REPLY, compilation.machine_code(json.loads(line), "parallel").hex(), flush=True)
