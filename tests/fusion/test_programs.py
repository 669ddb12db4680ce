"""Generated programs, fused against plain: mixed dtypes, layouts, mutation and graph breaks."""

import pytest
from hypothesis import Phase, given, settings

import opskit
from opskit.trace import plans
from tests.support.fused import assert_fuses
from tests.support.programs import programs


def check(strategy, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(strategy)
    def run(program):
        assert_fuses(program.function(), program.arguments)

    run()


def counts(quick, full):
    return pytest.mark.parametrize(
        "examples", [quick, pytest.param(full, marks=pytest.mark.exhaustive)]
    )


@counts(8, 40)
def test_compiled(target, examples):
    check(programs(rows=700, most_lines=6, breaks=0.3), examples)


@counts(2, 10)
def test_staged_on_the_gpu(gpu, examples):
    check(programs(rows=40, most_lines=5, breaks=0), examples)


@counts(150, 1000)
def test_small_arrays_go_step_by_step(interpreted, examples):
    with opskit.options(engine="auto"):
        check(programs(), examples)


@counts(250, 3000)
def test_tracing(interpreted, examples):
    check(programs(most_lines=12), examples)


@counts(100, 1000)
def test_large_and_small_arrays_together(interpreted, examples):
    with opskit.options(engine="auto"):
        check(programs(rows=11_000, most_lines=10), examples)


@counts(100, 1000)
def test_cuts_anywhere(interpreted, examples, monkeypatch):
    monkeypatch.setattr(plans, "MAX_KERNEL_STEPS", 3)
    check(programs(most_lines=12), examples)


@counts(250, 3000)
def test_recorded_steps_run_one_by_one(examples, interpreted, one_by_one):
    check(programs(most_lines=12), examples)


@counts(6, 60)
def test_inexact_steps_have_the_bits_of_the_operators(target, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(programs(rows=60, most_lines=5, breaks=0.3, inexact=True))
    def run(program):
        assert_fuses(program.function(), program.arguments, plain=program.by_operators())

    run()
