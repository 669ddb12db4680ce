"""Runs a script as `python` would, with NumPy accelerated."""

import os
import runpy
import sys

from opskit.takeover.switch import accelerate


def run(script: str, arguments: list[str], exact: bool) -> None:
    if not os.path.exists(script):
        sys.exit(f"python -m opskit run: there is no file {script!r}")
    accelerate(exact=exact)  # never restored: the script's threads and exit handlers outlive it
    sys.argv[:] = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")
