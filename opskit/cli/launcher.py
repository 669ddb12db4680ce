"""Runs a script as `python` would, with NumPy accelerated."""

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from opskit.acceleration.switch import accelerate


def run(script: str, arguments: list[str], exact: bool) -> None:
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
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))
