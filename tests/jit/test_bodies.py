"""A body computes what Python computes with it, and has the same bits on the GPU."""

import gc
import math
import os
import random
import types

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opskit
from opskit.backends.tables import tables
from opskit.runtime import disk_cache
from tests.jit.bodies import BODIES, SINGLES, asserts_twice, operands

ON_GPU = ["piecewise", "search"]  # the rest are exhaustive


def interpreted(function, *arrays):
    with np.errstate(all="ignore"):
        return np.array([function(*element) for element in zip(*arrays, strict=True)]).T


@pytest.mark.parametrize("name", BODIES)
def test_a_body_means_what_it_means_in_python(name):
    function, kinds, is_foreign = BODIES[name]
    op, arrays = opskit.vectorize(function), operands(kinds)
    results, expected = np.array(op(*arrays)), interpreted(function, *arrays)
    if expected.dtype.kind in "iu":
        assert_array_equal(results, expected)
    else:
        assert_allclose(results, expected, rtol=1e-11)
    assert ("left to Numba" in opskit.explain(op, *arrays)) == is_foreign


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ON_GPU else pytest.mark.exhaustive)
        for name, (_, _, is_foreign) in BODIES.items()
        if not is_foreign
    ],
)
def test_the_gpu_has_the_same_bits(gpu, name):
    function, kinds, _ = BODIES[name]
    op, arrays = opskit.vectorize(function), operands(kinds)
    results = gpu.to_host(op(*map(gpu.to_device, arrays)))
    with opskit.options(engine="auto"):
        assert_array_equal(results, op(*arrays), strict=True)


@pytest.mark.parametrize("dtype", "efd")
def test_functions_are_opskits_and_nothing_is_contracted(dtype):
    @opskit.vectorize
    def formula(x, y):
        return math.exp(x) * y + np.sin(y * 1000) * 0.1 - opskit.log(y) ** 2

    x, y = (a.astype(dtype) for a in operands("xp", 5000))
    x[7], y[9] = np.nan, 65 if dtype == "e" else 1e30  # for the sine's slow path
    expected = opskit.exp(x) * y + opskit.sin(y * 1000) * 0.1 - opskit.log(y) ** 2
    assert_array_equal(formula(x, y), expected, strict=True)


def test_only_the_branch_that_is_taken_reports(every_target):
    guarded = opskit.vectorize(lambda a, b: 0.0 if b == 0 else a / b)
    plain = opskit.vectorize(lambda a, b: min(a / b, 1.0))
    a, b = np.ones(9000), np.arange(9000.0)[::-1]
    with np.errstate(all="raise"):
        assert guarded(a, b)[-2:].tolist() == [1, 0]
        with pytest.raises(FloatingPointError, match="divide by zero encountered in <lambda>"):
            plain(a, b)


def repeated_squares(x):
    turns = 0
    while 0 < x < np.inf and turns < 99:
        x, turns = x * x, turns + 1
    return turns + math.log(turns)


@pytest.mark.parametrize(
    ("x", "kind"), [(2.0, "over"), (0.5, "under"), (-1.0, "divide"), (1.0, None)]
)
def test_a_loop_reports_what_it_meets(x, kind):
    met = []
    with np.errstate(all="call", call=lambda name, _: met.append(name)):
        opskit.vectorize(repeated_squares)(np.full(3, x))
    assert [name[: len(kind)] for name in met] == [kind] * bool(kind)


@pytest.mark.parametrize("dtype", ["i4", "i8"])
@pytest.mark.parametrize("loops", [False, True])
def test_integer_division_has_numpys_values_and_warnings(dtype, loops):
    @opskit.vectorize
    def divide(a, b):
        while loops and a == 12345:
            a += b
        return a // b, a % b, a // -1, a % 8

    lowest = np.iinfo(dtype).min
    a, b = (np.array(x, dtype) for x in ([7, -7, lowest, lowest, 9], [0, 2, -1, 3, -4]))
    with pytest.warns(RuntimeWarning) as caught:
        results = divide(a, b)
    with np.errstate(all="ignore"):
        a, b = a.astype("i8"), b.astype("i8")
        assert_array_equal(results, (a // b, a % b, a // -1, a % 8), strict=True)
    assert [str(x.message).split()[0] for x in caught] == [
        "divide",
        *["overflow"] * (dtype == "i8"),
    ]
    with opskit.options(zero_division="raise"), pytest.raises(ZeroDivisionError, match="divide"):
        divide(a, b)


TABLE = np.arange(4.0)


def checked(x):
    if x < 0:
        raise ValueError("negative")
    return TABLE[int(x)]


def test_an_exception_reaches_the_caller(every_target):
    op, x = opskit.vectorize(checked), np.ones(20_000)
    assert_array_equal(op(x), x)
    for value, kind, message in (-1, ValueError, "negative"), (4, IndexError, "out of bounds"):
        x[-5] = value
        with pytest.raises(kind, match=message):
            op(x)


def test_an_exception_from_numbas_code_reaches_the_caller():
    @opskit.vectorize
    def op(n):
        if n > 2:
            raise KeyError(n)
        return n

    with pytest.raises(KeyError, match="3"):
        op(np.arange(4))
    assert op(2) == 2


def test_a_third_exception_changes_no_type():
    op, one = opskit.vectorize(asserts_twice), np.float32(1)
    for i, w, kind, message in [
        (4, 1, IndexError, "out of bounds"),
        (0, -1, AssertionError, "negative"),
        (10**15, 1, IndexError, "out of bounds"),
        (0, 9, AssertionError, "large"),
    ]:
        with pytest.raises(kind, match=message):
            op([1, i], one * w)
    assert_array_equal(op([1, 3], one), SINGLES[[1, 3]], strict=True)


@numba.njit
def look_up(i):
    return TABLE[i]


@numba.njit("float64(int64, int64)")
def look_up_deep_down(i, depth):
    return look_up(i) if depth == 0 else look_up_deep_down(i, depth - 1)


HELPERS = types.ModuleType("helpers")
HELPERS.look_up = look_up


def changes_a_list(i):
    found = [0.0]
    found.append(HELPERS.look_up(i) if i < 9 else TABLE[i])
    return found[-1]


@pytest.mark.parametrize("function", [lambda i: look_up_deep_down(i, i), changes_a_list])
def test_numbas_code_checks_its_bounds(function):
    op = opskit.vectorize(function)
    assert op([1, 3]).tolist() == [1, 3]
    assert not op.is_pure
    for index in 4, 11:
        with pytest.raises(IndexError):
            op([1, index])


def test_a_range_is_not_searched():
    """The first would take centuries."""

    @opskit.vectorize
    def op(x):
        return x in range(-4, 2**62, 3), x not in range(5, -5, -2), x in range(int(x > 0))

    for x in np.arange(-9, 9), np.array([-4, 2.5, 3, 0, 1e300, np.nan]), np.uint64([2, 2**63 + 3]):
        listed = range(-4, 99, 3), range(5, -5, -2), range(0)
        expected = [[y in numbers for y in x.tolist()] for numbers in listed]
        assert_array_equal(op(x), np.array(expected) ^ [[False], [True], [False]])


def test_a_table_is_no_part_of_the_code(every_target):
    """Nor is it stale, once another copy has taken the place of the first."""
    at = np.array([0, 2**20 - 1, 77])
    for _ in range(2):
        table = np.arange(2**21, dtype=">i4")[::2]
        op = opskit.vectorize(lambda i, table=table: table[i])
        assert op(at).tolist() == (2 * at).tolist()
        table[:] = 0
        assert op(at).tolist() == (2 * at).tolist()
        del op
        gc.collect()
        assert not [x for x in tables.values() if x.size == 2**20]
    assert max(x.st_size for x in disk_cache.usage().values()) < table.nbytes


def rarely_costly(x):
    if x > 2:
        return math.sin(x) ** 2 + math.exp(x) + math.log(x - 3)
    return x + 1


@pytest.mark.parametrize("step", [1, 33, 1000, 10**6])
def test_a_costly_branch_is_right_however_rare(step):
    op, x = opskit.vectorize(rarely_costly), np.linspace(-1, 1, 50_003)
    x[::-step] += 5
    x[9000:19000] += 5
    x[77] = np.nan
    assert "cheap_attempt(v0)" in opskit.explain(op, x)
    with np.errstate(all="ignore"):
        expected = np.where(x > 2, opskit.sin(x) ** 2 + opskit.exp(x) + opskit.log(x - 3), x + 1)
    assert_array_equal(op(x), expected)
    many = np.tile(x, 20)  # so that a thread's block has several tiles
    assert_array_equal(opskit.fuse(lambda x: op(x) * 2)(many), np.tile(expected, 20) * 2)
    assert_array_equal(op(y := x.copy(), out=y), expected)
    x[5] = 3
    with pytest.warns(RuntimeWarning, match="divide by zero encountered in rarely_costly"):
        op(x)


def test_a_costly_branch_warns_though_its_result_is_unused():
    op, x = opskit.vectorize(rarely_costly), np.linspace(-1, 1, 50_003)
    x[5] = 3
    with pytest.warns(RuntimeWarning, match="divide by zero encountered in rarely_costly"):
        assert opskit.fuse(lambda x: op(x).shape)(x) == x.shape


def test_an_element_that_is_not_needed_is_not_computed():
    """Collatz's loop never ends for 0, nor for most of what a failed fast path leaves."""
    collatz, n = opskit.vectorize(BODIES["collatz"][0]), np.array([0, 6, -1])
    assert collatz(n, where=n > 0, out=np.full(3, 9)).tolist() == [9, 8, 9]
    huge = np.arange(2**62, 2**62 + 100_000)
    with opskit.options(engine="serial"):
        assert_array_equal(
            opskit.fuse(lambda a, b: collatz(a % b + 1))(huge, huge * 0 + 7)[:50],
            collatz(huge[:50] % 7 + 1),
        )


def orbit(c, most):
    """Loops in a loop, with ways out of each, and a sine that may need its slow path."""
    z, total = 0j, np.float32(0)
    for turn in range(most):
        z = z * z + c
        while abs(z.real) > 1:
            z /= 1.5
            if z.imag > 1.9:
                return total + np.sin(z.real * 1e30), -turn
        total += np.float32(z.real)
    return total, most


def test_elements_in_lockstep_have_their_own_results():
    """Where underflow is detected, they go one by one."""
    op, (c, most) = opskit.vectorize(orbit), operands("zi", 3001)
    c[::97], most[::2] = np.nan, 3
    with np.errstate(all="ignore"):
        results = op(c * 1.5, most)
        assert "lockstep(count, lanes" in opskit.explain(op, c, most)
    with np.errstate(all="ignore", under="call", call=lambda *_: None):
        assert "lockstep(count, lanes" not in opskit.explain(op, c, most)
        assert_array_equal(results, op(c * 1.5, most))


def statements(rng, depth, in_loop):
    """Random control flow, in which every loop ends."""
    for _ in range(rng.randint(1, 3)):
        x, y, z = (rng.choice("abc") for _ in range(3))
        test = rng.choice([f"{x} < {y}", f"{x} > 1 or n % 3 == 0", f"0 < {x} < 2 and n", "n & 1"])
        i, kind = f"i{depth}", rng.randrange(9) if depth else rng.randrange(4)
        if kind < 3:
            yield rng.choice(
                [f"{x}, {y} = {y}, {z} / 2 - 1", f"{x} = {y} - {z} * 0.75", f"{x} = 1", "n += 1"]
            )
        elif kind == 3:
            yield f"if {test}: " + rng.choice([f"return {x} + n", *["break", "continue"] * in_loop])
        else:
            headers = [f"if {test}:", f"for {i} in range(n % 5):", f"for {i} in (1, 2.5):"]
            headers += [f"for {i} in range(4, n % 3, -1):", f"while n < 30 and ({test}):"]
            yield headers[kind - 4]
            yield "    n += 1" if kind in (4, 8) else f"    {x} += {i}"
            yield from ("    " + line for line in statements(rng, depth - 1, in_loop or kind > 4))
            if rng.random() < 0.3:
                yield "else:"
                yield from ("    " + line for line in statements(rng, depth - 1, in_loop))


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(x, marks=pytest.mark.exhaustive) for x in range(2, 40))]
)
def test_random_control_flow(seed):
    rng, scope = random.Random(seed), {}
    lines = [
        "c = 0",
        *statements(rng, 3, False),
        *statements(rng, 2, False),
        "return a - b + c * n",
    ]
    exec("def f(a, b, n):\n    " + "\n    ".join(lines), scope)
    op, arrays = opskit.vectorize(scope["f"]), operands("xxn")
    assert_array_equal(op(*arrays), interpreted(scope["f"], *arrays))
    assert "left to Numba" not in opskit.explain(op, *arrays)


def plain_helper(x):
    return x.bit_length()  # here


@numba.njit
def broken_helper(x):
    return x.missing  # here


def calls_python(x):
    y = x + 1
    return plain_helper(y)


def asks_the_system(x):
    values = [x, x]
    os.getcwd()  # here
    return values[0]


def returns_text(x):
    return "text"  # here


def shifts_a_float(x):
    return x << 2  # here


def recurses(x):
    return x if x < 1 else RECURSES(x - 1)  # here


RECURSES = opskit.vectorize(recurses)


def misspells(x):
    return math.epx(x)  # here


@pytest.mark.parametrize(
    "function",
    [
        calls_python,
        asks_the_system,
        returns_text,
        shifts_a_float,
        misspells,
        recurses,
        lambda x: broken_helper(x),
    ],
)
def test_a_refusal_is_short_and_names_the_line(function):
    out = np.full(3, 7.0)
    with pytest.raises(TypeError, match=r'test_bodies.py", line \d+\n.*# here$') as caught:
        opskit.vectorize(function)(np.ones(3), out=out)
    assert len(str(caught.value)) < 500
    assert out.tolist() == [7] * 3


def test_the_gpu_refuses_what_it_lacks(gpu):
    function, out = BODIES["gamma"][0], gpu.to_device(np.full(3, 7.0))
    line = function.__code__.co_firstlineno + 2
    with pytest.raises(TypeError, match=f"gamma is left to Numba .*line {line}.*CPU only"):
        opskit.vectorize(function)(gpu.to_device(np.ones(3)), out=out)
    assert gpu.to_host(out).tolist() == [7] * 3
