"""The manual's rules for types, against Python's own numbers, NumPy's scalars and Numba."""

import math
import random

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opskit

SEEDS = [*range(3), *(pytest.param(x, marks=pytest.mark.exhaustive) for x in range(3, 40))]
KEYS = (0x123456789ABCDEF1, 0xFEDCBA9876543211)
u8, u64, f32 = np.uint8, np.uint64, np.float32


@numba.njit
def root(a):
    g = 1.0
    for _ in range(60):  # in float32 the test never holds
        if abs(g * g - a) <= 1e-10:
            return g
        g = 0.5 * (g + a / g)
    return -1.0


def last_even(x):
    found = -1
    for k in range(99):
        if (x + k) % 2 == 0 and k < x:
            found = x + k
    return found


RULES = [
    (lambda r, g, b: (77 * r + 150 * g + 29 * b) >> 8, u8([200, 100, 250]), np.int64(147)),
    (lambda a, b: a // b + ~a, np.int8([-128, -1]), np.int64(255)),
    (lambda a, b: max(a, b), u8([1, 2]), u8(2)),
    (lambda a, b: (a - 201) * b, (u8(200), f32(2)), f32(-2)),
    (lambda a, b: (a + 1) * b, (np.int32(2**24), f32(1)), np.float64(2**24 + 1)),
    (lambda px, bits: px / (2**bits - 1), (u8(200), 12), np.float64(200 / 4095)),
    (lambda v, t0, t1: v * (t1 - t0), (f32(2), 1.7e9, 1.7e9 + 30), f32(60)),
    (lambda a, b: a * (b - 1), (np.complex64(1j), 1 + 1e-9j), np.complex64(-1e-9)),
    (lambda a, b: a / b + 0.5, (f32(1), np.int64(2)), np.float64(1)),
    (lambda a, n: n if a.real > 0 else -1, (np.complex64(1), 7), np.int64(7)),
    (lambda a: math.sqrt(a), (u8(2),), np.sqrt(2.0)),
    (lambda a: (a > 0) - (a < 0), (np.float64(-2),), np.int64(-1)),
    (lambda a: root(a), (f32(2),), np.float64(root.py_func(2.0))),
    (lambda a, b: (a < b, b > -1), (np.int64(2**62), u64(2**62 + 1)), (np.True_, np.True_)),
    (lambda a: (-1 * a * 0.5, -a * 0.5), (u64(8),), (np.float64(-4), np.float64(-4))),
    (lambda a: (a & -a, a & ~1, a + 1), (u64(2**63),), (u64(2**63), u64(2**63), u64(2**63 + 1))),
    (lambda a, b: (a + b, b / -a), (np.int64(1), u64(2**62)), (u64(2**62 + 1), -np.exp2(62.0))),
    (lambda a, b: a ^ b, (u64(1), 2**63), u64(2**63 + 1)),
    (lambda a: -1 if a == 0 else a & 3, (u64(0),), np.int64(-1)),
    (lambda a: (a < 2**64, a > -(2**70)), (u64(2**64 - 1),), (np.True_, np.True_)),
    (last_even, (u64(0),), np.int64(-1)),
    (lambda i: KEYS[i], (0,), u64(KEYS[0])),
    (lambda i: i * KEYS[1] % 2**64, (3,), u64(3 * KEYS[1] % 2**64)),
]


@pytest.mark.parametrize(("function", "given", "expected"), RULES)
def test_the_rules(function, given, expected):
    assert repr(opskit.vectorize(function)(*given)) == repr(expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * b,
        lambda a, b: -1 * (a << 63),
        lambda a, b: a if b > 0 else b,
        lambda a, b: a - (1 - b),
        lambda a, b: KEYS[~(a - 1)],
    ],
)
def test_a_uint64_never_changes_a_sign(function):
    with pytest.raises(OverflowError, match="a uint64 meets a signed integer"):
        opskit.vectorize(function)(u64(1), np.int64(-1))


def test_a_huge_integer_is_refused():
    with pytest.raises(TypeError, match="an integer does not fit in 64 bits"):
        opskit.vectorize(lambda a: a * 2**70)(1)


def test_an_integer_is_rounded_exactly():
    t = np.array([1_700_000_000_123_450_000, 2**62 + 5, 15, 25, -15, -25, -26, 0])
    digits = np.array([2, 0, -1, -2, -6, -18, -20])[:, None]
    expected = [[round(x, n) for x in t.tolist()] for n in digits.ravel().tolist()]
    assert opskit.vectorize(lambda t, n: round(int(t), n))(t, digits).tolist() == expected


def test_under_a_signature_a_sum_is_a_float64():
    def repeated(x):
        s = 2.0**24
        for _ in range(999):
            s += x
        return s

    assert opskit.vectorize(["float64(float32)"])(repeated)(f32(1)) == 2**24 + 999


def test_a_narrow_result_can_be_asked_for():
    op = opskit.vectorize(lambda a, b: (a + b) // 2)
    assert_array_equal(op(u8([200]), u8(250), dtype=u8), u8([225]), strict=True)
    with pytest.raises(TypeError, match=r"Cannot cast .* output from dtype\('int64'\)"):
        op(u8([200]), u8(250), out=u8([0]))


def with_turns(turns):
    def body(n, x, y):
        whole, product, s, t = 0, 1, 1e9 + 0.5, x
        for i in range(turns):
            if i < 3:
                whole, product = whole + n * i, product * 2**30 + i
                s, t = s - 1e9 + x**i, (x if i == 0 else y) * x + t / 3
        return whole, product, s, t

    return opskit.vectorize(body)


def test_unrolling_changes_nothing():
    given = np.int32([2**30, -7]), f32([1.1, 0.3]), np.float64(0.7)
    short, long = with_turns(3), with_turns(1000)
    assert ["lockstep(" in opskit.explain(op, *given) for op in (short, long)] == [False, True]
    for a, b in zip(short(*given), long(*given), strict=True):
        assert_array_equal(a, b, strict=True)


def expression(rng, leaves, forms, depth):
    if not depth:
        return rng.choice(leaves)
    return (
        f"({rng.choice(forms).format(*(expression(rng, leaves, forms, depth - 1) for _ in 'xy'))})"
    )


def function_of(*results):
    return eval(f"lambda a, b, n, t: ({', '.join(results)})")


def integers(rng, code):
    info = np.iinfo(code)
    return np.array(
        [info.min, info.max, *(rng.randint(info.min, info.max) for _ in range(30))], code
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_integers_are_pythons(seed):
    """No step leaves int64: only the leaves are multiplied."""
    rng = random.Random(seed)
    leaves = ["a", "b", "n", "a * 77", "b * n", "a * t", "-a", "~b", "b << 9", "b**2", "300"]
    forms = ["{} + {}", "{} - {}", "{} // ({} | 1)", "{} % ({} | 1)", "{} >> ({} & 7)", "{} ^ {}"]
    forms += ["abs({}) & {}", "max({}, {})", "{} if a < b else {}", "round({}, -1) - ({} > 0)"]
    texts = [expression(rng, [f"({x})" for x in leaves], forms, 3) for _ in range(4)]
    for codes in (rng.choice("BHI") + rng.choice("bBhH"), rng.choice("bhi") + rng.choice("bh")):
        a, b, n, t = *(integers(rng, x) for x in codes), rng.randint(-70000, 70000), 1000
        function = function_of(*texts)
        expected = [function(x, y, n, t) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        assert_array_equal(opskit.vectorize(function)(a, b, n, t), np.array(expected).T, str(texts))
    # Numba has unsigned integers in uint64, negates the lowest in its own dtype, and rounds floats.
    a, b = a[1:], b[1:]
    function = function_of(" + ".join(texts).replace("round(", "min("))
    assert_array_equal(*(m.vectorize(function)(a, b, n, t) for m in (opskit, numba)), str(texts))


@pytest.mark.parametrize("seed", SEEDS)
def test_floats_are_numpys_or_numbas(seed):
    rng = random.Random(seed)
    leaves = ["a", "a", "a", "b", "n", "t", "(t - 1e9)", "0.1", "3", "(b // 2)", "(a * a)"]
    forms = ["{} + {}", "{} - {}", "{} * {}", "{} / (abs({}) + 0.5)"]
    texts = [f"a * 0.5 + {expression(rng, leaves, forms, 2)}" for _ in range(6)]
    texts = [text.replace("b", "(b % 5)").replace("a(b % 5)s", "abs") for text in texts]
    a, b = f32([rng.uniform(-3, 3) for _ in range(32)]), integers(rng, rng.choice("bhi"))
    n, t, function = rng.randint(-5, 5), 1e9 + rng.random(), function_of(*texts)
    expected = zip(*(function(x, y, n, t) for x, y in zip(a, b, strict=True)), strict=True)
    for text, x, y in zip(texts, opskit.vectorize(function)(a, b, n, t), expected, strict=True):
        assert_array_equal(x, np.array(y), text, strict=True)
    function, signature = function_of(" + ".join(texts)), [f"f8(f4, {b.dtype}, i8, f8)"]
    results = (m.vectorize(signature)(function)(a, b, n, t) for m in (opskit, numba))
    assert_array_equal(*results, str(texts))
