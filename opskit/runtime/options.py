"""Options, local to the thread or task."""

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple, get_args

Engine = Literal["auto", "serial", "parallel", "cuda"]
ZeroDivision = Literal["numpy", "raise"]
_CORES = os.cpu_count() or 1


class Options(NamedTuple):
    engine: str
    threads: int | None
    zero_division: str

    @property
    def thread_limit(self) -> int:
        """The most threads that these options allow. The pool's size applies as well."""
        return 1 if self.engine == "serial" else self.threads or 2**12

    @property
    def likely_threads(self) -> int:
        """`thread_limit` on this machine's cores, for decisions that must not start the pool."""
        return min(self.thread_limit, _CORES)


def _one_of(name: str, value: str, choices: object) -> str:
    if value not in get_args(choices):
        listed = ", ".join(map(repr, get_args(choices)))
        raise ValueError(f"{name} must be one of {listed}, not {value!r}")
    return value


def _thread_limit(threads: int) -> int:
    if isinstance(threads, bool) or not hasattr(threads, "__index__"):
        raise TypeError(f"threads must be an integer, not {threads!r}")
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    return operator.index(threads)


DEFAULTS = Options(
    _one_of("OPSKIT_ENGINE", os.environ.get("OPSKIT_ENGINE") or "auto", Engine), None, "numpy"
)
current = ContextVar("opskit.options", default=DEFAULTS)


@contextmanager
def options(
    *,
    engine: Engine | None = None,
    threads: int | None = None,
    zero_division: ZeroDivision | None = None,
) -> Iterator[None]:
    """Set options within a `with` block, for this thread or task. Omitted ones are inherited.

    Parameters
    ----------
    engine
        "auto" leaves exact calls that are too small to gain to NumPy. "serial" and "parallel" run
        opskit's kernel at every size, and "cuda" runs it on the GPU. Device arrays stay on their
        GPU under any engine. The environment variable OPSKIT_ENGINE sets the default.
    threads
        The most threads that a call may use. Numba's own limit applies as well.
    zero_division
        "numpy" gives 0 and a warning for an integer zero divisor; "raise" raises ZeroDivisionError.
    """
    chosen = current.get()
    if engine is not None:
        chosen = chosen._replace(engine=_one_of("engine", engine, Engine))
    if threads is not None:
        chosen = chosen._replace(threads=_thread_limit(threads))
    if zero_division is not None:
        chosen = chosen._replace(
            zero_division=_one_of("zero_division", zero_division, ZeroDivision)
        )
    token = current.set(chosen)
    try:
        yield
    finally:
        current.reset(token)
