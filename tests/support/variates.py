"""The distributions of stream format 1 in mpmath, written from docs/random.md."""

import itertools

from mpmath import mp, mpf

from tests.support.stream import Stream


def _u(word, width=64):
    return (word + mpf(0.5)) / 2**width


def _ndtri(u):
    return mp.sqrt(2) * mp.erfinv(2 * u - 1)


def _fold(u):
    return 2 * min(u, 1 - u)


class Variates(Stream):
    """Each method takes the element's index, and then its parameters. Use 128 bits or more."""

    def halves(self, series, i):
        upper, lower = divmod(self.block(series, i), 2**64)
        return _u(lower), _u(upper)

    def u(self, i, dtype):
        if dtype == "d":
            return _u(self.word(64, i))
        word = self.word(32, i)
        return _u(word, 32) if 256 <= word < 2**32 - 256 else _u(word << 64 | self.word(64, i), 96)

    def standard_normal(self, i, dtype="d"):
        return _ndtri(self.u(i, dtype))

    def standard_exponential(self, i, dtype="d"):
        return -mp.log(self.u(i, dtype))

    def _gamma(self, i, a, first, half):
        d = a + (a < 1) - mpf(1) / 3
        for series in itertools.count(first):
            u1, u2 = self.halves(series, i)
            v = (1 + (z := _ndtri(u1)) / mp.sqrt(9 * d)) ** 3
            if v > 0 and _fold(u2) <= mp.exp(z**2 / 2 + d * (1 - v + mp.log(v))):
                return d * v * (self.halves(2, i)[half] ** (1 / mpf(a)) if a < 1 else 1)

    def standard_gamma(self, i, a):
        return -mp.log(self.halves(2, i)[0]) if a == 1 else self._gamma(i, mpf(a), 3, 0)

    def beta(self, i, a, b):
        x, y = self._gamma(i, mpf(a), 3, 0), self._gamma(i, mpf(b), 128, 1)
        return x / (x + y)

    def standard_t(self, i, df):
        u1, u2 = self.halves(2, i)
        return mp.sinpi(u2 - mp.nint(u2)) * mp.sqrt(df * mp.expm1(-2 * mp.log(u1) / df))

    def _count(self, i, m, r, probability):
        if m < 10:
            sums = itertools.accumulate(map(probability, itertools.count()))
            u = float(self.fraction("d", i))
            return next(k for k, total in enumerate(sums) if total > u)
        s = mp.sqrt(m * (1 - r))
        b = 1.15 + 2.53 * s
        a = 0.0248 * b + 0.01 * r - 0.0873
        for series in itertools.count(3):
            u1, u2 = self.halves(series, i)
            y = 0.5 - abs(x := u1 - mp.nint(u1))
            k = int(mp.floor((2 * a / y + b) * x + m + 0.5))
            bar = _fold(u2) * (2.83 + 5.1 / b) * s / (a / y**2 + b)
            if k >= 0 and probability(k) / probability(mp.floor(m + r)) > bar:
                return k

    def poisson(self, i, lam):
        m = mpf(lam)
        return self._count(i, m, 0, lambda k: m**k * mp.exp(-m) / mp.factorial(k))

    def binomial(self, i, n, p):
        r = mpf(min(p, 1 - p))
        k = self._count(i, n * r, r, lambda k: mp.binomial(n, k) * r**k * (1 - r) ** (n - k))
        return n - k if p > 0.5 else k
