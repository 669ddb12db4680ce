"""Derive every constant of the transcendental kernels, and write opskit/kernels/coefficients.py.

Run from the repository's root: `python -m scripts.fit_coefficients`.
"""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mpmath import mp, mpf

TARGET = Path(__file__).parent.parent / "opskit" / "kernels" / "coefficients.py"
PRECISIONS = (24, 53)  # of float32 and float64
WORKING_BITS, NODES, REWEIGHTINGS = 320, 160, 12

Curve = Callable[[mpf], mpf]


def rounded(value: mpf, precision: int) -> mpf:
    with mp.workprec(precision):
        return +value


@dataclass
class Fit:
    """A polynomial that keeps `weight * |target - polynomial|` small on an interval."""

    name: str
    meaning: str
    target: Curve
    weight: Curve
    interval: tuple[float, float]
    terms: tuple[int, int]
    single_interval: tuple[float, float] | None = None

    def solve(self, precision: int, terms: int) -> tuple[list[mpf], mpf]:
        """Coefficients and worst error, by Lawson's iteration from least squares to minimax."""
        low, high = (precision == 24 and self.single_interval) or self.interval
        angles = (mp.pi * (i + 0.5) / NODES for i in range(NODES))
        nodes = [low + (high - low) * (1 + mp.cos(angle)) / 2 for angle in angles]
        weights = [self.weight(x) for x in nodes]
        rows = [
            [w * x**n for n in reversed(range(terms))] for x, w in zip(nodes, weights, strict=True)
        ]
        values = [w * self.target(x) for x, w in zip(nodes, weights, strict=True)]
        emphasis = [mpf(1)] * NODES
        attempts = []
        for _ in range(REWEIGHTINGS):
            solution = _least_squares(rows, values, emphasis, precision)
            errors = [abs(mp.fdot(row, solution) - v) for row, v in zip(rows, values, strict=True)]
            attempts.append((solution[::-1], max(errors)))
            emphasis = [e * error / max(errors) for e, error in zip(emphasis, errors, strict=True)]
        return min(attempts, key=lambda attempt: attempt[1])

    def source(self) -> str:
        solutions, errors = zip(*map(self.solve, PRECISIONS, self.terms), strict=True)
        return "\n".join([_remark(self.meaning, errors), _table(self.name, solutions)])


@dataclass
class RationalFit:
    """As `Fit`, for `P(x) / Q(x)` with `Q(0) = 1`. The nodes are spaced on a logarithmic scale."""

    name: str
    meaning: str
    target: Curve
    weight: Curve
    intervals: tuple[tuple[float, float], ...]
    terms: tuple[tuple[int, int], ...]  # of P and of Q

    def solve(self, precision: int, interval: tuple, terms: tuple) -> tuple[list, list, mpf]:
        """Each turn fits `P - target * Q`, divided by the last Q (Sanathanan and Koerner)."""
        (low, high), (above, below) = map(mpf, interval), terms
        angles = (mp.pi * (i + 0.5) / NODES for i in range(NODES))
        nodes = [low * (high / low) ** ((1 + mp.cos(angle)) / 2) for angle in angles]
        points = [(x, self.target(x), self.weight(x)) for x in nodes]
        rows = [
            [w * x**n for n in range(above)] + [-w * y * x**n for n in range(1, below)]
            for x, y, w in points
        ]
        values, emphasis, attempts = [w * y for _, y, w in points], [mpf(1)] * NODES, []
        for _ in range(REWEIGHTINGS):
            solution = _least_squares(rows, values, emphasis, precision)
            p, q = solution[:above], [mpf(1), *solution[above:]]
            divisors = [mp.fdot((c, x**n) for n, c in enumerate(q)) for x in nodes]
            misses = zip(rows, values, divisors, strict=True)
            attempts.append((p, q, max(abs((mp.fdot(r, solution) - v) / d) for r, v, d in misses)))
            emphasis = [d**-2 for d in divisors]
        return min(attempts, key=lambda attempt: attempt[2])

    def source(self) -> str:
        *sides, errors = zip(*map(self.solve, PRECISIONS, self.intervals, self.terms), strict=True)
        tables = zip((f"{self.name}_P", f"{self.name}_Q"), sides, strict=True)
        return "\n".join([_remark(self.meaning, errors), *(_table(*table) for table in tables)])


def _remark(meaning: str, errors: tuple) -> str:
    single, double = (f"2**{float(mp.log(error, 2)):.1f}" for error in errors)
    return f"# {meaning}. Errors {single}, {double}."


def _table(name: str, versions: tuple) -> str:
    lines = [_wrapped([repr(float(c)) for c in version]) for version in versions]
    return "\n".join([f"{name} = (", *lines, ")"])


def _least_squares(rows: list, values: list, emphasis: list, precision: int) -> list[mpf]:
    """Rounds the last unknown first, and lets the others make up for it (Babai's method)."""
    columns = list(zip(*rows, strict=True))
    stressed = [[e * c for e, c in zip(emphasis, column, strict=True)] for column in columns]
    lower = mp.cholesky(mp.matrix([[mp.fdot(a, b) for b in columns] for a in stressed]), tol=0)
    size = len(columns)
    image: list[mpf] = []
    for i in range(size):
        known = mp.fdot((lower[i, j], image[j]) for j in range(i))
        image.append((mp.fdot(stressed[i], values) - known) / lower[i, i])
    solution = [mpf(0)] * size
    for i in reversed(range(size)):
        known = mp.fdot((lower[j, i], solution[j]) for j in range(i + 1, size))
        solution[i] = rounded((image[i] - known) / lower[i, i], precision)
    return solution


def _wrapped(items: list[str]) -> str:
    text = f"({', '.join(items)}),"
    return textwrap.fill(text, 99, initial_indent=" " * 4, subsequent_indent=" " * 5)


def _parts(name: str, value: mpf, count: int, spare: tuple[int, int] = (0, 0)) -> str:
    """`value` as a sum of floats. The first ends in `spare` zeros, so its multiples are exact."""
    lines = [f"{name} = ("]
    for precision, zeros in zip(PRECISIONS, spare, strict=True):
        parts = [rounded(value, precision - zeros)]
        while len(parts) < count:
            parts.append(rounded(value - sum(parts), precision))
        lines.append(_wrapped([repr(float(part)) for part in parts]))
    return "\n".join([*lines, ")"])


def _two_over_pi(words: int = 20) -> str:
    with mp.workprec(64 * words + 64):
        whole = int(mp.ldexp(2 / mp.pi, 64 * (words - 1)))
    digits = [f"0x{(whole >> 64 * i) % 2**64:016X}" for i in reversed(range(words))]
    body = textwrap.indent(textwrap.fill(", ".join(digits) + ",", 96), " " * 4)
    return f"# In base 2**64, from the units down.\nTWO_OVER_PI_DIGITS = (\n{body}\n)"


def _two_over_pi_bands(exponents: range = range(17, 128, 23)) -> str:
    """A float32 from 2**e on is a multiple of 2**(e - 23), so earlier digits add whole turns."""
    lines = [
        "# From which float32 on, and the two float64 that then stand for 2/pi.",
        "TWO_OVER_PI_BANDS = (",
    ]
    for exponent in exponents:
        turn = mp.ldexp(4, 23 - exponent)
        rest = 2 / mp.pi - turn * mp.nint(2 / mp.pi / turn)
        high = mp.ldexp(turn, -54) * mp.nint(rest / mp.ldexp(turn, -54))
        lines.append(_wrapped([f"2.0**{exponent}", repr(float(high)), repr(float(rest - high))]))
    return "\n".join([*lines, ")"])


def _of_root(curve: Curve) -> Curve:
    return lambda z: curve(mp.sqrt(z))


def _odd_fit(name: str, function: Curve, reach: float, terms: tuple[int, int]) -> Fit:
    """To a relative error, for a function that starts as `x + c x**3`."""
    return Fit(
        name,
        f"{name.lower()}(x) = x + x**3 P(x**2) for |x| <= {reach}",
        _of_root(lambda x: (function(x) - x) / x**3),
        _of_root(lambda x: x**3 / function(x)),
        (0, reach**2),
        terms,
    )


def _log_fit(name: str, reach: float, terms: tuple[int, int]) -> Fit:
    return Fit(
        name,
        f"log((1 + s) / (1 - s)) = 2 s + s**3 P(s**2) for |s| <= {reach}",
        _of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        lambda z: z / 2,
        (0, reach**2),
        terms,
    )


def _tail_fit(name: str, meaning: str, scaled: Curve, pivot: int, ends: tuple, terms: tuple) -> Fit:
    """`scaled(x) = 1 + t P(t - 1/2)`, where `t = x / (x + pivot)`."""
    single, double = ((-0.5, end / (end + pivot) - 0.5) for end in ends)
    return Fit(
        name,
        meaning,
        lambda v: (scaled(pivot * (0.5 + v) / (0.5 - v)) - 1) / (0.5 + v),
        lambda v: 0.5 + v,
        double,
        terms,
        single,
    )


@cache
def _ndtri_divisor(s: mpf) -> mpf:
    """`t / z`, where `t = s**2 - 3/2` and `ndtr(-z) = exp(-t / 2) / 2`. By Newton's method."""
    t = s**2 - 1.5
    z = t / s
    for _ in range(12):
        tail = mp.ncdf(-z)
        z += (mp.log(2 * tail) + t / 2) * tail / mp.npdf(z)
    return t / z


def _between_roots(v: mpf) -> mpf:
    y = 1.25 * (1 + v) / (1 - v)
    return mp.loggamma(y) / ((y - 1) * (y - 2))


def _stirling_error(x: mpf) -> mpf:
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def _fits() -> list[Fit | RationalFit]:
    reach = 0.3467  # log(2) / 2, and what rounding adds to it
    return [
        Fit(
            "EXP",
            "exp(r) = 1 + r + r**2 P(r)",
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r**2 / mp.exp(r),
            (-reach, reach),
            (5, 10),
        ),
        Fit(
            "EXP2",
            "2**r = 1 + r P(r)",
            lambda r: (2**r - 1) / r,
            lambda r: abs(r) / 2**r,
            (-0.5, 0.5),
            (6, 11),
        ),
        Fit(
            "EXPM1",
            "expm1(r) = r + r**2 / 2 + r**3 P(r)",
            lambda r: (mp.expm1(r) - r - r**2 / 2) / r**3,
            lambda r: abs(r**3 / mp.expm1(r)),
            (-reach, reach),
            (5, 10),
        ),
        _odd_fit("TANH", mp.tanh, 0.185, (4, 6)),
        _odd_fit("SINH", mp.sinh, reach, (3, 5)),
        Fit(
            "COSH",
            "cosh(r) = 1 + r**2 P(r**2)",
            _of_root(lambda r: (mp.cosh(r) - 1) / r**2),
            lambda z: z,
            (0, reach**2),
            (3, 5),
        ),
        _log_fit("LOG", 0.1716, (3, 7)),
        _log_fit("LOG_TO_TWO", 0.3334, (4, 10)),
        Fit(
            "LONG_LOG",
            "log((1 + s) / (1 - s)) = 2 s + 2 s**3 / 3 + s**5 P(s**2)",
            _of_root(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
            lambda z: z**2 / 2,
            (0, 0.1716**2),
            (3, 7),
        ),
        Fit(
            "INVERSE_CBRT",
            "(1 + f)**(-1/3) = P(f), to half the precision",
            lambda f: 1 / mp.cbrt(1 + f),
            lambda f: mp.cbrt(1 + f),
            (-0.001, 0.29),
            (4, 7),
        ),
        _odd_fit("SIN", mp.sin, 0.8, (3, 6)),
        Fit(
            "COS",
            "cos(r) = 1 - r**2 / 2 + r**4 P(r**2)",
            _of_root(lambda r: (mp.cos(r) - 1 + r**2 / 2) / r**4),
            _of_root(lambda r: r**4 / mp.cos(r)),
            (0, 0.8**2),
            (3, 6),
        ),
        _odd_fit("ARCSIN", mp.asin, 0.5, (5, 12)),
        _odd_fit("ARCTAN", mp.atan, 0.5, (5, 12)),
        Fit(
            "ERF_NEAR",
            "erf(x) = x + x P(x**2) for |x| <= 7/8",
            _of_root(lambda x: mp.erf(x) / x - 1),
            _of_root(lambda x: x / mp.erf(x)),
            (0, 0.875**2),
            (7, 12),
        ),
        Fit(
            "ERF_FAR",
            "erf(7/8 + v) = 1 - 2**P(v) / 4",
            lambda v: mp.log(4 * mp.erfc(v + 0.875), 2),
            lambda v: mp.erfc(v + 0.875) * mp.ln2,
            (0, 6 - 0.875),
            (7, 20),
            (0, 4 - 0.875),
        ),
        _tail_fit(
            "ERFC",
            "erfc(x) exp(x**2) (1 + 2 x) = 1 + t P(t - 1/2), t = x / (x + 3)",
            lambda x: mp.erfc(x) * mp.exp(x**2) * (1 + 2 * x),
            3,
            (10.5, 27.5),
            (10, 23),
        ),
        _tail_fit(
            "NDTR",
            "ndtr(-x) exp(x**2 / 2) (2 + 3 x) = 1 + t P(t - 1/2), t = x / (x + 4)",
            lambda x: mp.ncdf(-x) * mp.exp(x**2 / 2) * (2 + 3 * x),
            4,
            (14.5, 39),
            (10, 23),
        ),
        RationalFit(
            "NDTRI",
            "-ndtri(exp(-t / 2) / 2) = t / (s + P(s) / Q(s)), s**2 = t + 3/2",
            lambda s: _ndtri_divisor(s) - s,
            lambda s: 1 / _ndtri_divisor(s),
            ((1.5**0.5, 14.5), (1.5**0.5, 38.6)),
            ((5, 6), (13, 14)),
        ),
        Fit(
            "GAMMALN",
            "gammaln(y) = (y - 1) (y - 2) P((y - 5/4) / (y + 5/4)), 1/2 <= y <= 3",
            _between_roots,
            lambda v: 1 / _between_roots(v),
            (-3 / 7, 7 / 17),
            (11, 24),
        ),
        Fit(
            "STIRLING",
            "What Stirling's formula lacks of gammaln(x) = P(1 / x**2) / x, x >= 3",
            _of_root(lambda r: _stirling_error(1 / r) / r),
            mp.sqrt,
            (0, 1 / 9),
            (3, 11),
        ),
    ]


def source() -> str:
    with mp.workprec(WORKING_BITS):
        sections = [
            '"""From scripts/fit_coefficients.py. Each constant is (float32, float64)."""',
            "# fmt: off",
            _parts("LN2", mp.ln2, 2),
            _parts("SHORT_LN2", mp.ln2, 2, spare=(9, 12)),
            _parts("SHORT_LOG10_2", mp.log10(2), 2, spare=(9, 12)),
            _parts("LOG2_E", 1 / mp.ln2, 2),
            _parts("LOG10_E", 1 / mp.ln10, 2),
            _parts("TWO_THIRDS", mpf(2) / 3, 2),
            _parts("HALF_PI", mp.pi / 2, 3),
            _parts("SHORT_QUARTER_PI", mp.pi / 4, 2, spare=(2, 2)),
            _two_over_pi(),
            _two_over_pi_bands(),
            *(fit.source() for fit in _fits()),
        ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    TARGET.write_text(source())
