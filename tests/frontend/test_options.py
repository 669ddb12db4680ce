"""Options, `explain`, and floating-point exceptions under each mode of `np.errstate`."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opskit
from opskit.backends.cpu.threads import pool
from tests.support.llvm import optimised
from tests.support.oracle import assert_same_outcome, outcome

LARGE = np.arange(2.0**18)


def engine_now():
    return opskit.explain(opskit.fmod, 1.0, 2.0).engine


def test_options_nest_and_stay_in_their_thread():
    with ThreadPoolExecutor(1) as other:
        other.submit(engine_now).result()  # without the GIL, a new thread inherits the context
        with opskit.options(engine="auto"), opskit.options(engine="serial"):
            with opskit.options(threads=1):
                assert engine_now() == "serial"
            assert other.submit(engine_now).result() != "serial"


def test_options_stay_in_their_task():
    async def under(engine):
        with opskit.options(engine=engine):
            await asyncio.sleep(0)
            return engine_now()

    async def both():
        return await asyncio.gather(under("serial"), under("parallel"))

    assert asyncio.run(both()) == ["serial", "parallel"]


@pytest.mark.parametrize(
    "bad", [{"engine": "gpu"}, {"threads": 0}, {"threads": 1.5}, {"zero_division": "warn"}]
)
def test_a_bad_option_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))), opskit.options(**bad):
        pass


def test_explain_says_who_and_why():
    with opskit.options(engine="auto"):
        assert "too few" in opskit.explain(opskit.fmod, [1.0], 2).reason
        assert "object" in opskit.explain(opskit.fmod, LARGE.astype(object), 2).reason
        out = np.zeros_like(LARGE)
        large = opskit.explain(opskit.fmod, LARGE, 2, out=out)
    assert large.engine == ("parallel" if pool().size() > 1 else "serial")
    assert large.loop == "fmod dd->d"
    assert large.nest.startswith("for item in")
    assert "def work(item, descriptor, errors):" in str(large)
    assert not out.any()
    with pytest.raises(TypeError, match="opskit's operators"):
        opskit.explain(len, LARGE)


@pytest.mark.parametrize("numba_target", ["cpu", "parallel"])
@pytest.mark.parametrize(("name", "code"), [("remainder", "d"), ("floor_divide", "i")])
def test_kernels_divide_in_vectors(name, code, numba_target):
    x = LARGE.astype(code)
    source = opskit.explain(getattr(opskit, name), x, x).source
    pool()
    assert re.search(r"fdiv <\d+ x (float|double)>", optimised(source, numba_target))


class Log(list):
    write = list.append

    def __call__(self, *message):
        self.append(message)


@pytest.mark.parametrize("mode", ["ignore", "warn", "raise", "call", "log", "print"])
def test_errstate_is_obeyed_in_any_thread(mode, engine, capfd):
    x, y = np.full(50_000, -(2**31), "i4"), np.full(50_000, 3, "i4")
    y[0], y[-1] = -1, 0

    def observe(module):
        log = Log()
        with opskit.options(engine=engine), np.errstate(all=mode, call=log):
            return outcome(module.floor_divide, x, y), log, capfd.readouterr()

    with ThreadPoolExecutor(1) as other:
        ours, theirs = other.map(observe, (opskit, np))
    assert_same_outcome(ours[0], theirs[0])
    assert ours[1:] == theirs[1:]


def test_a_warning_names_the_callers_line(engine):
    with pytest.warns(RuntimeWarning) as caught:
        opskit.fmod(LARGE, 0.0)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "call",
    [
        lambda: opskit.divide(np.ones(3), 0.0),
        lambda: opskit.divide([1.0], [0.0]),
        lambda: opskit.divide(np.ones((3, 1)), np.zeros(200)),
        lambda: opskit.divide(LARGE.astype("g") + 1, 0.0),
        lambda: opskit.divide.accumulate(np.array([1.0, 0.0])),
        lambda: opskit.divide.reduce(np.array([1.0, 0.0])),
    ],
)
def test_a_warning_names_the_callers_line_when_numpy_runs_the_call(call):
    with opskit.options(engine="auto"), pytest.warns(RuntimeWarning) as caught:
        call()
    assert [(x.filename, x.lineno) for x in caught] == [(__file__, call.__code__.co_firstlineno)]
    assert np.geterrcall() is None


@pytest.mark.parametrize("at", [0, 1500, 20_000, 2**18 - 1])
@pytest.mark.parametrize("others", [1.0, np.nan])
def test_a_single_error_is_found_anywhere(at, others, engine):
    y = np.full(LARGE.size, others)
    y[::2] = 1
    y[at] = 0
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        opskit.divide(LARGE + 1, y)
