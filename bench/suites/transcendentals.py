"""The transcendental functions: large arrays, small ones and hard data."""

from functools import partial

import numpy as np

import opskit
from bench.rows import SIZES, Contest, Row, Suite, peer, ufunc_contest, uniform
from opskit.kernels.record import catalogue

CASES = [
    (name, dtype)
    for name, record in sorted(catalogue().items())
    if record.is_transcendental and (peer("scipy") or not record.special)
    for dtype in ("float32", "float64")
    if np.dtype(dtype).char in record.own_bits
]
SMALL_SIZES = (10, 1_000, 10_000)
SLOW_CALL = 50_000  # nanoseconds of NumPy's, above which a small call has a target


def kernel_of(name, dtype):
    return next(
        k for loop, k in catalogue()[name].kernels.items() if loop[-1] == np.dtype(dtype).char
    )


def operands(name, dtype, size):
    domain = kernel_of(name, dtype).domain
    return [uniform(dtype, size, *span, seed) for seed, span in enumerate(domain)]


def special_contest(name, *arrays, tolerance, peers):
    """SciPy's time goes in NumPy's column."""
    out = np.empty_like(arrays[0])
    modules = {"opskit": opskit.special, "numpy": peer("scipy.special")}
    calls = {label: partial(getattr(m, name), *arrays, out=out) for label, m in modules.items()}
    if (torch := peers and peer("torch")) and (function := getattr(torch.special, name, None)):
        calls["torch"] = partial(
            function, *map(torch.from_numpy, arrays), out=torch.from_numpy(out)
        )
    return Contest(calls, (len(arrays) + 1) * out.nbytes, tolerance)


def contest(name, arrays, peers):
    make = special_contest if catalogue()[name].special else ufunc_contest
    return make(name, *arrays, tolerance=100 * np.finfo(arrays[0].dtype).eps, peers=peers)


def plain(name, dtype, size, peers=True):
    return contest(name, operands(name, dtype, size), peers)


def small_rows():
    for size in SMALL_SIZES:
        for name, dtype in CASES:
            goal = 0.8 if size * kernel_of(name, dtype).cost > SLOW_CALL else None
            yield Row(f"{name} {dtype}", size, partial(plain, name, dtype, peers=False), goal)


def _with_a_tenth(name, special, size):
    (x,) = operands(name, "float64", size)
    return np.where(uniform("f", size, 0, 1, seed=3) < 0.1, special, x)


def _complex(dtype, size):
    return uniform("d", 2 * size, -10, 10).view("D").astype(dtype)


OTHER = {
    "exp float64, 10% NaN": partial(_with_a_tenth, "exp", np.nan),
    "exp float64, 10% overflow": partial(_with_a_tenth, "exp", 1e3),
    "log float64, 10% negative": partial(_with_a_tenth, "log", -1),
    "log10 float32, 0.1% zeros": lambda size: np.floor(uniform("f", size, 0, 1000)),
    "sin float32 up to 1e9": lambda size: uniform("f", size, 0, 1e9),
    "tan float32 up to 1e9": lambda size: uniform("f", size, 0, 1e9),
    "sin float64 up to 1e300": lambda size: uniform("d", size, 0, 1e300),
    "tan float64 up to 1e18": lambda size: uniform("d", size, 0, 1e18),
    "exp float16": lambda size: uniform("e", size, -8, 8),
    "log2 float16": lambda size: uniform("e", size, 0.01, 100),
    "tanh float16": lambda size: uniform("e", size, -5, 5),
    "exp complex64": partial(_complex, "F"),
    "exp complex128": partial(_complex, "D"),
    "log complex64": partial(_complex, "F"),
    "log complex128": partial(_complex, "D"),
}


def other(label, size):
    return contest(label.split()[0], [OTHER[label](size)], peers=False)


SUITES = [
    Suite(
        "Transcendental functions",
        [
            Row(f"{name} {dtype}", size, partial(plain, name, dtype), 1.3, 0.8)
            for size in SIZES
            for name, dtype in CASES
        ],
        mean_over_best=2.5,
        about="SciPy stands in for NumPy where only it has the function.",
    ),
    Suite("Transcendental functions of small arrays", list(small_rows())),
    Suite(
        "Transcendentals of hard data and other dtypes",
        [Row(label, SIZES[0], partial(other, label)) for label in OTHER],
    ),
]
