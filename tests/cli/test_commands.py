"""`python -m opskit`."""

import re

import pytest

from tests.support.processes import finish, start


def test_the_first_command_checks_and_times_the_operators():
    printed = finish(start("-m", "opskit", NUMBA_NUM_THREADS=2))
    assert re.search(r"remainder +float64 +same bits +[\d.]+x NumPy +parallel", printed)
    assert printed.endswith("Every result is NumPy's.")


def test_warm_info_and_clear(tmp_path):
    def command(*words):
        return finish(start("-m", "opskit", *words, OPSKIT_CACHE_DIR=tmp_path))

    (tmp_path / "mine.txt").touch()
    assert command("warm", "cbrt").startswith("Compiled 3 kernels; 6 are in")
    assert command("warm", "cbrt").startswith("Compiled 0 kernels")
    facts = dict(line.split(maxsplit=1) for line in command("info").splitlines())
    assert {"NumPy", "Numba", "threads", "vectors", "GPU"} <= facts.keys()
    assert facts["cache"].startswith(f"{tmp_path} (6 kernels")
    assert command("cache", "clear").startswith("Removed 6 kernels")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["warm", "options"], "no operator 'options'"), (["run", "absent.py"], "no file 'absent.py'")],
)
def test_a_bad_command_names_the_cause(words, cause):
    process = start("-m", "opskit", *words)
    assert cause in process.communicate()[1]
    assert process.returncode == 1
