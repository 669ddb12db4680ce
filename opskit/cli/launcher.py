"""Runs a script as `python` would, with NumPy accelerated, and fused if asked."""

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from opskit.acceleration.switch import accelerate
from opskit.capture.function import run_module


def _hide_launcher(error: BaseException, path: str) -> None:
    """The traceback that Python is about to print is to begin in the script."""
    hook, first = sys.excepthook, error.__traceback__
    while first and first.tb_frame.f_code.co_filename != path:
        first = first.tb_next

    def report(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        hook(kind, error.with_traceback(first), first)

    sys.excepthook = report


def run(script: str, arguments: list[str], exact: bool, fuse: bool) -> None:
    if not os.path.isfile(script):
        sys.exit(f"python -m opskit run: there is no file {script!r}")
    accelerate(exact=exact)  # never restored: the script's threads and exit handlers outlive it
    sys.argv[:] = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    # Not runpy, which would take `__main__` away again while those may still pickle from it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    path = main.__file__ = os.path.abspath(script)
    loader = main.__loader__ = SourceFileLoader("__main__", path)
    vars(main)["__builtins__"] = builtins
    try:
        code = loader.source_to_code(loader.get_data(path), path)
        (run_module if fuse else exec)(code, vars(main))
    except (Exception, KeyboardInterrupt) as error:
        _hide_launcher(error, path)
        raise
