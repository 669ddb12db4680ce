"""`python -m opskit`."""

import re

import numpy as np
import pytest

from opskit.backends.cpu.launcher import threads_functions
from opskit.cli import check
from tests.support.processes import finish, start


def test_the_first_command_checks_and_times_a_sample():
    printed = finish(start("-m", "opskit", NUMBA_NUM_THREADS=2, CUDA_VISIBLE_DEVICES=""))
    rows = dict(re.findall(r"\] (.*?)  +(.*?) +[\d.]+x NumPy", printed))
    assert list(rows) == list(check.WORK)
    assert rows["remainder"] == rows["a fused formula"] == "same bits"
    assert printed.endswith("Every result is right.")


@pytest.mark.parametrize(("name", "error"), [("add", 2e-7), ("exp", 1e-5), ("normal draws", 0.05)])
def test_the_first_command_sees_a_wrong_result(name, error):
    right = np.linspace(1, 2, 100, dtype="f")
    assert check._verdict(name, right * (1 + error), right) == check.DIFFERENT


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.exhaustive), 4])
def test_the_first_command_checks_the_gpu(step, gpu, monkeypatch, capsys):
    monkeypatch.setattr(check, "WORK", dict(list(check.WORK.items())[::step]))
    monkeypatch.setattr(check, "GPU_SHAPE", (32, 64))
    monkeypatch.setattr(check, "QUEUED", 1)
    monkeypatch.setattr(check, "_on_cpu", lambda *_: ("left out", ""))
    assert check.check() == 0
    rows = re.findall(r"same bits +\d+ µs +\d+% of a copy", capsys.readouterr().out)
    assert len(rows) == len(check.WORK)
    monkeypatch.setattr(check, "WORK", {"add": check.WORK["add"]})
    monkeypatch.setattr(check, "copy_to_host", lambda x: np.ones(x.shape, x.dtype))
    assert check.check() == 1
    assert check.DIFFERENT in capsys.readouterr().out


def test_warm_info_and_clear(tmp_path):
    def command(*words):
        return finish(start("-m", "opskit", *words, OPSKIT_CACHE_DIR=tmp_path))

    (tmp_path / "mine.txt").touch()
    kept = 9 + len(threads_functions())
    assert command("warm", "cbrt").startswith(f"Compiled 3 kernels; {kept} are in")
    assert command("warm", "cbrt").startswith("Compiled 0 kernels")
    facts = dict(line.split(maxsplit=1) for line in command("info").splitlines())
    assert {"NumPy", "Numba", "threads", "vectors", "GPU"} <= facts.keys()
    assert facts["cache"].startswith(f"{tmp_path} ({kept} kernels")
    assert command("cache", "clear").startswith(f"Removed {kept} kernels")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["warm", "options"], "no operator 'options'"), (["run", "absent.py"], "no file 'absent.py'")],
)
def test_a_bad_command_names_the_cause(words, cause):
    process = start("-m", "opskit", *words)
    assert cause in process.communicate()[1]
    assert process.returncode == 1
