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

from opskit.targets import native
from opskit.targets.threads import pool

BAR = 30
KERNELS_PER_PROCESS = 6  # fewer do not repay starting one


def _show(done: int, total: int) -> None:
    """On a terminal the bar is redrawn; in a log it takes ten lines."""
    if sys.stderr.isatty() or 10 * done // total != 10 * (done - 1) // total:
        bar = f"opskit: compiling [{'#' * (BAR * done // total):<{BAR}}] {done}/{total}"
        end = "\r" if sys.stderr.isatty() and done < total else "\n"
        print(bar, end=end, file=sys.stderr, flush=True)


def _start_worker() -> "subprocess.Popen[str]":
    # Not multiprocessing: it would import the user's script again, or fix the start method.
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    return subprocess.Popen(
        [sys.executable, "-m", __name__],
        env={**os.environ, "PYTHONPATH": paths},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def compile_ahead(sources: Iterable[str]) -> int:
    """Have the parallel form of each source in the cache; return how many were not."""
    missing = [each for each in dict.fromkeys(sources) if not native.is_cached(each, "parallel")]
    own = threading.local()

    def delegate(source: str) -> None:
        if not hasattr(own, "worker"):
            own.worker = workers.enter_context(_start_worker())
        print(json.dumps(source), file=own.worker.stdin, flush=True)
        if not own.worker.stdout.readline():
            raise RuntimeError("a process that compiles kernels for opskit has died")

    count = min(pool().size(), 1 + len(missing) // KERNELS_PER_PROCESS)
    with ExitStack() as workers, ThreadPoolExecutor(count) as threads:
        for done, _ in enumerate(threads.map(delegate, missing), 1):
            _show(done, len(missing))
    return len(missing)


if __name__ == "__main__":
    pool()
    for line in sys.stdin:
        native.machine_code(json.loads(line), "parallel")
        print(flush=True)
