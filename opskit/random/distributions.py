"""Checks a distribution's parameters as NumPy does, and chooses its method by their range."""

import math
from typing import Any, NoReturn

import numpy as np

from opskit.ir.builder import DOUBLE, INT64
from opskit.kernels.discrete_draws import LARGE_MEAN
from opskit.random.recipes import LARGE, SMALL, UNIT, Method, Recipe, floating, whole_numbers

LARGEST_RATE = 2.0**63 - 10 * 2.0**31.5  # ten deviations short of overflow, as in NumPy


def real_numbers(name: str, given: Any) -> np.ndarray:
    values = np.asarray(given)
    if values.dtype == object:  # `astype` would make NaN of None
        return np.asarray(np.frompyfunc(float, 1, 1)(values), DOUBLE)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real, not {values.dtype}")
    return np.array(values, DOUBLE, copy=None if values.ndim else True)  # a lazy draw keeps it


def _refuse(name: str, *parameters: np.ndarray) -> NoReturn:
    getattr(np.random.default_rng(0), name)(*parameters)  # NumPy words the error
    raise ValueError(f"a parameter of {name} is out of range")


def _extremes(values: np.ndarray) -> tuple[float, float]:
    """Both are NaN if any value is. An empty array is within any range."""
    if values.size <= 1:
        return (values.item(),) * 2 if values.size else (math.inf, -math.inf)
    return values.min(), values.max()


def _least(values: np.ndarray) -> float:
    """NumPy lets NaN pass, and counts -0.0 as negative."""
    least = np.fmin.reduce(values, None, initial=math.inf) if values.ndim else values.item()
    return -1 if least == 0 and np.signbit(values[values == 0]).any() else least


def _case(least: float, most: float, boundary: float) -> int | None:
    return LARGE if least >= boundary else SMALL if most < boundary else None


def _gamma_case(least: float, is_alone: bool) -> int | None:
    """A shape up to 1 takes a further step, which leaves the others as they are."""
    return LARGE if least > 1 else UNIT if least == 1 and is_alone else None


def standard(name: str, dtype: Any) -> Recipe:
    return Recipe(floating(name, np.dtype(dtype)))


def normal(name: str, mean: Any, deviation: Any) -> Recipe:
    """`name` may also be "lognormal"."""
    parameters = real_numbers("the mean", mean), real_numbers("the deviation", deviation)
    if _least(parameters[1]) < 0:
        _refuse(name, *parameters)
    return Recipe(Method(name, DOUBLE), parameters)


def exponential(scale: Any) -> Recipe:
    if _least(scale := real_numbers("scale", scale)) < 0:
        _refuse("exponential", scale)
    return Recipe(Method("exponential", DOUBLE), (scale,))


def gamma(shape: Any, scale: Any, dtype: Any = DOUBLE) -> Recipe:
    shape, scale = real_numbers("shape", shape), real_numbers("scale", scale)
    if (least := _least(shape)) < 0 or _least(scale) < 0:
        _refuse("gamma", shape, scale)
    method = floating("gamma", np.dtype(dtype))._replace(case=_gamma_case(least, not shape.ndim))
    return Recipe(method, (shape, scale))


def beta(a: Any, b: Any) -> Recipe:
    parameters = real_numbers("a", a), real_numbers("b", b)
    least_a, least_b = map(_least, parameters)
    if least_a <= 0 or least_b <= 0:
        _refuse("beta", *parameters)
    return Recipe(
        Method("beta", DOUBLE, LARGE if least_a >= 1 and least_b >= 1 else None), parameters
    )


def with_degrees(name: str, df: Any) -> Recipe:
    """For `chisquare` and `standard_t`."""
    if (least := _least(df := real_numbers("df", df))) <= 0:
        _refuse(name, df)
    case = _gamma_case(float(least) / 2, not df.ndim) if name == "chisquare" else None
    return Recipe(Method(name, DOUBLE, case), (df,))


def poisson(lam: Any) -> Recipe:
    least, most = _extremes(lam := real_numbers("lam", lam))
    if not (least >= 0 and most <= LARGEST_RATE):
        _refuse("poisson", lam)
    return Recipe(Method("poisson", INT64, _case(least, most, LARGE_MEAN)), (lam,))


def binomial(n: Any, p: Any) -> Recipe:
    n, p = whole_numbers("n", n), real_numbers("p", p)
    (fewest, most), (low, high) = _extremes(n), _extremes(p)
    if most >= 2**63:
        raise OverflowError(f"n is out of bounds for int64: {most}")
    n = np.array(n, INT64, copy=None if n.ndim else True)
    if not (fewest >= 0 and low >= 0 and high <= 1):
        _refuse("binomial", n, p)
    means = float(fewest) * float(min(low, 1 - high)), float(most) * float(min(high, 1 - low, 0.5))
    return Recipe(Method("binomial", INT64, _case(*means, LARGE_MEAN)), (n, p))
