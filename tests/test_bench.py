"""The benchmark refuses wrong answers, and publishes one table without disturbing the others."""

import json
import shutil

import numpy as np
import pytest

from bench import publish
from bench.machine_code import cost_of
from bench.measure import check
from bench.rows import Contest
from opskit.cli import timing


def test_a_turn_waits_until_the_last_ones_threads_stop_spinning(monkeypatch):
    naps, began = [], []
    monkeypatch.setattr(timing.time, "sleep", naps.append)
    monkeypatch.setattr(timing.time, "process_time", lambda: sum(naps[:3]))
    timing.best_times({"call": lambda: began.append(len(naps))}, 1e-4, rounds=1)
    assert began[0] == 4


@pytest.mark.parametrize("tolerance", [0, 1e-9])
def test_a_wrong_last_element_posts_no_time(tolerance):
    right = np.linspace(1, 2, 100_001)
    wrong = np.append(right[:-1], 2 + 1e-7)
    check(Contest({"opskit": right.copy, "numpy": right.copy}, 0, tolerance))
    with pytest.raises(AssertionError):
        check(Contest({"opskit": wrong.copy, "numpy": right.copy}, 0, tolerance))


def test_a_table_replaces_only_its_own_rows(tmp_path, monkeypatch):
    data = tmp_path / "benchmarks.json"
    shutil.copy(publish.DOCS / data.name, data)
    monkeypatch.setattr(publish, "DOCS", tmp_path)
    monkeypatch.setattr(publish, "_draw", lambda title, tables: None)
    before = json.loads(data.read_text())
    old = next(table for table in before if table["title"] == "Exact operators")
    new = old | {"rows": [{"work": "slow add", "elements": 2**9, "speedup": {"numpy": 0.5}}]}
    publish.publish(new)
    assert json.loads(data.read_text()) == [new if table is old else table for table in before]
    assert "slow add at 2^9, 0.50x" in (tmp_path / "benchmarks.md").read_text()


def test_a_cost_is_read_from_the_shortest_path_through_the_loop():
    body = """
        MOV R0, 0; .L_top: LDG.E R2, [R4.64]; LDG.E R3, [R6.64]; FADD R2, R2, R3;
        @P0 BRA `(.L_store); CALL.REL `(slow); .L_store: STG.E [R8.64], R2; @P1 BRA `(.L_top); EXIT
    """
    lines = [x.strip().rpartition(": ") for x in body.split(";")]
    code = "".join(f"{label}{colon}\n/*0000*/ {x};\n" for label, colon, x in lines)
    head = "REGCOUNT index@(gufunc) /*0004*/ .word 0x20"
    assert cost_of(f"{head}\n.text.gufunc:\n{code}", 4, False) == (6 + 1 / 4, 2, 32, False)
