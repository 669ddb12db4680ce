"""No other code meets a tracer or overtakes a write, and pending work is owed."""

import functools
import sys
import threading
import warnings
from unittest import mock

import numpy as np
import pytest

import opskit
from opskit.capture import capture
from opskit.capture.rewriting import rewrite
from opskit.schedule.program import Program
from tests.support.fused import assert_fuses, defined
from tests.support.interpreter import interpreting
from tests.support.processes import run
from tests.support.python_programs import python_program


@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 8000), marks=pytest.mark.exhaustive)], ids=len
)
def test_starred_calls_containers_and_generators(interpreted, seeds):
    for seed in seeds:
        function, arguments = python_program(seed)
        try:
            assert_fuses(function, arguments)
        except Exception as error:
            error.add_note(function.source)
            raise


def test_a_generator_that_outlives_its_call_records_nothing(interpreted):
    items, found = opskit.fuse(lambda x: (x * k + 1 for k in range(3)))(np.ones(4)), []
    thread = threading.Thread(target=lambda: found.extend(items))
    thread.start()
    thread.join()
    assert [(type(x), x[0]) for x in found] == [(np.ndarray, k + 1) for k in range(3)]


def paint(out, labels):
    out[labels == 1] = 7


def scale(out, labels):
    chosen = labels == 1
    out[chosen] = out[chosen] * 7


@pytest.mark.parametrize("function", [paint, scale])
def test_a_masked_write_touches_no_other_element(target, function, tmp_path):
    """A private map keeps the pages that are written, and shows the file's changes in the rest."""
    path, labels = tmp_path / "map", np.arange(2**16) // 2**15
    np.ones(2**16).tofile(path)
    out = np.memmap(path, float, "c")
    opskit.fuse(function)(out, labels)
    np.memmap(path, float, "r+")[:] = 2
    assert (out[0], out[-1]) == (2, 7)


def test_two_maps_of_one_file(interpreted, tmp_path):
    def smooth(source, sink):
        sink[1:-1] = source[:-2] + source[2:]
        return (source * 2).sum()

    def maps():
        np.arange(50).tofile(path := tmp_path / str(len([*tmp_path.iterdir()])))
        return [np.memmap(path, int, mode) for mode in ("r", "r+")]

    assert_fuses(smooth, maps)


def test_a_write_after_a_read_only_view_of_the_same_elements(interpreted):
    def step(state, shown):
        state += 2 * shown

    assert_fuses(step, lambda: [x := np.arange(9), np.broadcast_to(x, x.shape)])


def test_a_replaced_property_and_a_patched_function(interpreted):
    class Model:
        rate = property(lambda _: 2)

    fused = opskit.fuse(lambda model, x: np.sum(x * model.rate))
    assert fused(Model(), np.ones(3)) == 6
    Model.rate = property(lambda _: 5)
    assert fused(Model(), np.ones(3)) == 15
    with mock.patch.object(np, "sum", functools.wraps(np.sum)(lambda _: -1)):
        assert fused(Model(), np.ones(3)) == -1


def test_an_operator_that_draws_is_called_each_time():
    noisy = opskit.vectorize(lambda x: x + np.random.normal())
    assert opskit.fuse(lambda x: noisy(x) - noisy(x))(np.zeros(2**14)).std() > 1


def test_a_class_has_its_methods_fused(interpreted):
    @opskit.fuse
    class Model:
        g = 10

        def weight(self, mass):
            return self.twice(mass) * Model.g

        @staticmethod
        def twice(x):
            return x + x

    assert Model().weight(np.ones(3))[0] == 20
    assert len(opskit.explain(Model.weight, Model(), np.ones(3)).kernels) == 1


class Twice:
    @staticmethod
    def __call__(x):
        return x * 2


class Proxy:
    rate = property(lambda _: 1)

    def __getattribute__(self, name):
        return 2


def deleted_key(x):
    table = {(2.0, 2.0): 0}
    del table[(x + 1).min(), (x + 1).max()]
    return table


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.any(x + 1 > 0) is np.True_,
        lambda x: [each.__name__ for each in ((x + 1).min, (x + 1).max)],
        lambda x: Twice()(x + 1),
        lambda x: x * 2 * Proxy().rate,
        lambda x: np.zeros_like(x.reshape(4, -1).T, order="A").flags.f_contiguous,
        lambda x: [np.array(["a"], "T").copy().tolist(), np.empty_like(np.array(["a"], "T")).size],
        deleted_key,
    ],
)
def test_rarer_forms(interpreted, function):
    assert_fuses(function, lambda: [np.ones(12)])


@pytest.mark.parametrize(
    "update", ["u += 1", "u[...] = w + 1", "v = u + 1; u[...] = rounds + 1; w = v - 1"]
)
def test_interrupts_lose_no_result_and_no_write(update):
    script = """
        import random, signal, numpy as np, opskit
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        @opskit.fuse
        def advance(model, delay):
            w, rounds = (u := model["u"]) * 0, 0
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    UPDATE
                    w = w * 1.0 + 1
                    rounds += 1
            except KeyboardInterrupt:
                return w, rounds

        chance = random.Random(0)
        for delay in [0.3, *(chance.uniform(0.001, 0.004) for _ in range(150))]:
            model = {"u": np.zeros(10_000)}
            w, rounds = advance(model, delay)
            for x in (model["u"], w):
                assert rounds <= x.min() == x.max() <= rounds + 1, (rounds, x)
        print("whole")
    """
    assert run(script.replace("UPDATE", update)) == "whole"


def test_neither_a_freed_block_nor_deep_recursion_crashes():
    script = """
        import sys, numpy as np, opskit
        from multiprocessing.shared_memory import SharedMemory

        @opskit.fuse
        def increment(name):
            block = SharedMemory(name)
            x = np.ndarray(2**16, float, block.buf)
            x += 1

        def depth(x, n):
            return n and 1 + depth(x, n - 1)

        block = SharedMemory(create=True, size=2**19)
        increment(block.name)
        block.unlink()
        sys.setrecursionlimit(10**6)
        print(np.frombuffer(bytes(block.buf)).sum(), opskit.fuse(depth)(np.ones(10**5), 60_000))
    """
    assert run(script) == "65536.0 60000"


class Body:
    def __init__(self, mass):
        self.mass = mass

    def energy(self):
        return self.mass * 2


class Heavy(Body):
    def energy(self):
        return np.sort(np.ones(2**16) * 3) + super().energy()


class Delegating:
    __slots__ = ("inner", "other")

    def __init__(self, x):
        self.other = x
        self.inner = x

    def __getattr__(self, name):
        return getattr(self.inner, name)


def replaced_item(x, _):
    fields = np.empty(2, object)
    fields[0] = old = x
    fields[0] = old * 2
    return old, fields[0]


def cleaned_in_place(x, small):
    small[0] = np.nan
    before = np.isnan(x.reshape(-1, 4) + small)
    np.nan_to_num(small, copy=False)
    return before


def sorted_in_place(x, small):
    before = x.reshape(-1, 4) * small
    np.median(a=small, overwrite_input=True)
    return before


def in_a_nested_list(x, _):
    x += 1
    return np.abs([[x, x], [x, x]]), np.max([(x, x)], axis=0)


def copied(x, _):
    y = np.array(x, copy=1)
    y += 1
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: (x[(is_rare := x < 99)], x[~is_rare])[::-1],
        lambda x, _: {"many": x[x > 99], "few": x[x <= 99]},
        lambda x, _: np.arange(x.size) + np.roll(x, 1),
        lambda x, _: np.concatenate([x[5:], x[:5]]) * np.linspace(0, 1, x.size),
        lambda x, _: Heavy(x + 1).energy(),
        lambda x, _: Delegating(x + 1).inner,
        lambda x, _: list(map((x.reshape(256, -1) + 1).max, (0, 1))),
        lambda x, _: np.array([x.astype("i4").astype(code) for code in ("i2", "u2", "f4")]),
        replaced_item,
        cleaned_in_place,
        sorted_in_place,
        in_a_nested_list,
        copied,
    ],
)
def test_large_and_small_arrays_under_default_settings(interpreted, function):
    with opskit.options(engine="auto"):
        assert_fuses(function, lambda: [np.arange(2.0**16), np.array([4.0, 3, 2, 1])])


def test_a_draw_beside_a_roll(target):
    def function(rng, x):
        return rng.random(x.size) + np.roll(x, 1)

    ours, theirs = (
        f(opskit.random.Generator(0), np.arange(999.0)) for f in (opskit.fuse(function), function)
    )
    assert np.array_equal(ours, theirs)


def test_a_long_comprehension_is_not_searched_again_and_again(interpreted, monkeypatch):
    searched, search = [], capture._replace_tracers
    monkeypatch.setattr(
        capture, "_replace_tracers", lambda x, y: searched.append(len(x)) or search(x, y)
    )
    assert_fuses(lambda x: [(x > k).sum() for k in range(200)], lambda: [np.arange(9)])
    assert 0 < sum(searched) < 4000


def painted(colour):
    def function(x, _):
        image = x.astype("u1").reshape(-1, 4)
        image[:, :3] = colour
        image[image[:, 3] > 9, :] = 1
        return image

    return function


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: x[np.arange(x.size)[x % 3 > 0]],
        lambda x, _: x.reshape(-1, 2)[np.arange(2**15)[x[::2] > 99], 0],
        lambda x, _: x[x > 9] * x.reshape(-1, 1)[x > 9][:3],
        lambda x, _: (x[x > 9].astype(">f8"), x.sum().astype(str)),
        lambda x, _: x * opskit.power(2, (x - 5).astype(int).min()),
        lambda x, small: np.max([[small] * 60] * 60),
        lambda x, _: [np.mean([*range(n)]) for n in [*range(1, 60)] * 3],
        painted([300, -1, 3]),
        painted((1.5, 2, np.nan)),
        painted((1.5, 2, 3)),
    ],
)
def test_selections_as_indices_and_lists_as_values(interpreted, function):
    with opskit.options(engine="auto"):
        assert_fuses(function, lambda: [np.arange(2.0**16) % 200, np.ones(4)])


def test_an_array_in_the_callers_list_misses_what_follows_an_exception(interpreted):
    def function(x, out):
        out.append(y := x * 2)
        with np.errstate(all="raise"):
            z = 1 / x
        y += 1
        return z

    with np.errstate(all="ignore"):
        assert_fuses(function, lambda: [np.arange(5.0), []])


def test_a_loop_of_ever_new_lengths_soon_compiles_nothing(target, monkeypatch):
    def chebyshev(x, n):
        before, now = x * 0 + 1, x * 1
        for _ in range(n):
            before, now = now, 2 * x * now - before
        return now

    fused, x = opskit.fuse(chebyshev), np.linspace(-1, 1, 99)
    graphs, run = set(), Program.run

    def noting(program, memory):
        graphs.update(x.stage.graph for phase in program._phases for x in phase.assemblies)
        return run(program, memory)

    monkeypatch.setattr(Program, "run", noting)
    with interpreting():
        for n in range(1, 40):
            assert np.array_equal(fused(x, n), chebyshev(x, n))
    assert len(graphs) < 16


def test_a_write_back_copy_shares_memory_with_its_views(interpreted):
    def function(x, y):
        x += 1
        return y * 2

    access = [["readwrite", "updateifcopy"]]
    with np.nditer(np.ones(9, "f"), [], access, "d", casting="same_kind") as walk:
        (x,) = walk.operands
        assert opskit.fuse(function)(x, x[::-1]).tolist() == [4] * 9


class Keyed(type):
    __hash__ = type.__hash__

    def __eq__(cls, other):
        return cls.key == other.key


class Unit(metaclass=Keyed):
    key, scale = 1, 2.0


def test_the_search_for_dead_variables_runs_no_metaclass():
    def function(x, unit):
        y = x * unit.scale
        return float((y + 1).sum())

    assert opskit.fuse(lambda x: function(x, UNIT))(np.ones(2**16)) == 3 * 2**16


UNIT = Unit()


class Unconvertible:
    def __array__(self, *args, **keywords):
        raise AssertionError("Python's own operator converts nothing")

    def __float__(self):
        return 1.5


@pytest.mark.parametrize("zero_division", ["numpy", "raise"])
@pytest.mark.parametrize(
    "source",
    [
        "return '%d losses: %s' % (65, [0.5] * 65)",
        "return '%d %s %s' % (1, range(3), a.shape)",
        "return '%.1f' % (Unconvertible(),)",
        "return '%s' % a[:2], '%s' % a, b'%r' % a[:2]",
        "parts = [a[:k] for k in range(65)]; parts *= 2; return len(parts), len(2 * parts)",
        "return a[:65] * ([2] * 65), [3] * 65 % a[:65].astype(int)",
        "return bool(chain)",
    ],
)
def test_pythons_operators_on_text_and_sequences(interpreted, source, zero_division):
    chain = functools.reduce(lambda rest, k: (k, rest), range(2000), ())
    function = defined("a, chain", f"a += 1; {source}", {"Unconvertible": Unconvertible})
    with opskit.options(engine="auto", zero_division=zero_division):
        ours, theirs = (f(np.ones(9000), chain) for f in (opskit.fuse(function), function))
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("length", [10, 20_000, 200_000])
def test_a_formula_of_any_length_keeps_its_variables(interpreted, length):
    source = "def compute(text): return eval(text, {}, sys._getframe(1).f_locals)"
    exec(compile(source, "site-packages/formulas.py", "exec"), library := {"sys": sys})
    function = defined("a, text", "y = a * 2; return compute(text)", library)
    assert_fuses(function, lambda: [np.ones(70_000), "y + 1".ljust(length)])


@pytest.mark.parametrize("compiles", [False, True])
def test_builtin_sum_warns_at_each_callers_line(compiles, request):
    request.getfixturevalue("interpreted" if compiles else "one_by_one")
    for source in ("t = sum([a, -a]); return t * 2", "pass; pass; t = sum([a, -a]); return t * 2"):
        function, lines = defined("a", source), []
        for each in (function, opskit.fuse(function)):
            with pytest.warns(RuntimeWarning, match="invalid value encountered in add") as caught:
                each(np.full(9000, np.inf))
            lines.append([(x.filename, x.lineno) for x in caught])
        assert lines[0] == lines[1]


@pytest.mark.parametrize("empty", [(0,), (0, 1, 1)])
def test_an_empty_array_hides_no_large_step(interpreted, empty):
    function = opskit.fuse(defined("a, b, e", "y = a * b + 1; z = e * 2 + 1; return y, z"))
    with opskit.options(engine="auto"):
        for a, b in ([np.ones(3)] * 2, [np.ones(70_000)] * 2, (np.ones((300, 1)), np.ones(300))):
            function.run(recorder := capture.Capture(rewrite), (a, b, np.empty(empty)), {})
            assert recorder.activity >= (2 if a.size > 3 else 0)


@pytest.mark.parametrize("method", ["mean", "std"])
def test_a_method_of_an_empty_selection_warns_at_the_users_line(method):
    def warned(function):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function(np.ones(100_000))
        return [(x.filename, x.lineno, str(x.message)) for x in caught]

    function = {"mean": lambda x: x[x > 5].mean(), "std": lambda x: x[x > 5].std()}[method]
    with opskit.options(engine="auto"):
        assert warned(opskit.fuse(function)) == warned(function) != []
