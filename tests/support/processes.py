"""Runs Python in a fresh process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start(*arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OPSKIT_ENGINE": "auto"}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What it printed, provided that it succeeded."""
    try:
        printed, errors = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return printed.strip()


def run(code, **variables):
    return finish(start("-c", textwrap.dedent(code), **variables))
