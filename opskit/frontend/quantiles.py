"""`median`, `quantile`, `percentile` and their `nan` forms, from each slice's order statistics.

The ranks and weights are those of Hyndman and Fan (1996). Their arithmetic is in NumPy's order, in
the dtype of `q`, so that the bits are NumPy's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opskit.backends.cpu.selection import Selection
from opskit.frontend.arguments import Fallback
from opskit.frontend.functions import Call, Function
from opskit.frontend.jobs import Job, host_array, require_size
from opskit.internals.numpy_internals import NO_VALUE
from opskit.kernels.installed_numpy import RELEASE
from opskit.runtime.error_state import warn
from opskit.runtime.options import current

_PLOTTING_POSITIONS = {"interpolated_inverted_cdf": (0, 1), "hazen": (0.5, 0.5), "weibull": (0, 0)}
_PLOTTING_POSITIONS |= {"median_unbiased": (1 / 3, 1 / 3), "normal_unbiased": (3 / 8, 3 / 8)}
_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}
_KEEPS_PRECISION_OF_Q = np.lib.NumpyVersion(np.__version__) >= "2.4.1"
MIN_SIZE = 2**15
_MASKED_MEDIAN = 600  # NumPy's nanmedian of shorter slices lays its result out in another way


def _ranks(counts: np.ndarray, q: np.ndarray, method: str) -> tuple[list[np.ndarray], Any]:
    """For slices of so many numbers: one rank, or two and the weight of the second."""
    last = np.maximum(counts - 1, 0)
    if method == "median":
        return [last // 2, (last + 1) // 2], None
    n, position = counts.astype(q.dtype), (counts - 1).astype(q.dtype) * q
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        position = n * q + (alpha + q * (1 - alpha - beta)) - 1
    elif method.endswith("inverted_cdf"):
        position = n * q - 1
    elif method == "midpoint":
        position = 0.5 * (np.floor(position) + np.ceil(position))
    elif method == "closest_observation":  # a tie goes to the even observation, counting from 1
        position = n * q - 1 - 0.5
        position = np.floor(position) + (position % 2 != 1)
    if method in ("inverted_cdf", "closest_observation", *_ROUNDINGS) or (
        method == "linear" and q.dtype.kind == "i"
    ):
        return [_ROUNDINGS.get(method, np.ceil)(position).astype(np.intp).clip(0, last)], None
    is_above = position >= (counts - 1).astype(position.dtype)
    lower = np.where(position < 0, 0, np.where(is_above, -1, np.floor(position))).astype(np.intp)
    weight = position - lower
    if method == "averaged_inverted_cdf":
        weight = np.where(weight == 0, 0.5, 1.0)
    elif method == "midpoint":
        weight = np.where(position % 1 == 0, 0.0, 0.5)
    upper = np.where(is_above | (position < 0), lower, np.floor(position) + 1).astype(np.intp)
    ranks = [np.where(x < 0, last, np.minimum(x, last)) for x in (lower, upper)]
    return ranks, weight.astype(position.dtype)


def _interpolated(low: Any, high: Any, weight: Any, dtype: np.dtype) -> Any:
    """From whichever end is nearer, so that the result never leaves the interval."""
    step = high - low if RELEASE >= (2, 4) else np.subtract(high, low)  # which warn in other words
    result = np.asarray(np.add(low, step * weight.astype(dtype)))
    return np.subtract(high, step * (1 - weight).astype(dtype), out=result, where=weight >= 0.5)


class _Quantiles:
    """Of the slices along the last axis of `a`. `reference` is NumPy's function."""

    def __init__(
        self, a: np.ndarray, q: np.ndarray, method: str, skips_nans: bool, reference: Call
    ) -> None:
        self.q, self.method, self.skips_nans, self.reference = q, method, skips_nans, reference
        self.order = sorted(range(a.ndim - 1), key=lambda axis: -abs(a.strides[axis]))
        self.a = a.transpose(*self.order, -1)
        self.selection = Selection(self.a, q, current.get())

    def _values(self, counts: np.ndarray, which: Any, dtype: np.dtype) -> Any:
        """`which` says for each slice where its count is. Without it, there is only one."""
        q, outer = self.q, self.a.shape[:-1]
        ranks, weight = _ranks(counts[:, None], q.reshape(1, -1), self.method)
        if self.method == "median" and which is None and counts[0] % 2:
            del ranks[1]  # adding a number to itself might overflow
        picked = self.selection.pick(np.hstack(ranks), 0 if which is None else which)
        picked = picked.reshape(-1, *q.shape, *outer)
        if self.method == "median":
            return picked.mean(axis=0)
        if weight is None:
            return picked[0]
        weight = weight.T if which is None else weight.T.take(which, axis=1)
        spread = (1,) * len(outer) if which is None else outer
        return _interpolated(picked[0], picked[1], weight.reshape(q.shape + spread)[()], dtype)

    def _of_any_counts(self, counts: np.ndarray, dtype: np.dtype) -> np.ndarray:
        length, rows = self.a.shape[-1], len(counts)
        sizes, which = (
            (np.arange(length + 1), counts) if length < rows else (counts, np.arange(rows))
        )
        with np.errstate(all="ignore"):
            result = self._values(sizes, which, dtype)
        # The slow path: NumPy warns for each slice in which infinities meet or a sum overflows.
        is_finite = np.isfinite(result).reshape(-1, rows).all(axis=0)
        if (is_doubtful := (~is_finite & (counts > 0)).reshape(self.a.shape[:-1])).any():
            result[..., is_doubtful] = self.reference(self.a[is_doubtful], axis=-1)
        return result

    def run(self, dtype: np.dtype) -> np.ndarray:
        """The axes of `q` come first. Where there are none at all, the array is 0-d."""
        a, q, selection = self.a, self.q, self.selection
        if self.skips_nans and a.dtype.kind == "f":
            counts = selection.counts()
            for _ in range(np.count_nonzero(counts == 0)):
                warn("All-NaN slice encountered", RuntimeWarning)
            if a.ndim > 1:
                result = self._of_any_counts(counts, dtype)
            else:
                result = self._values(counts, None, dtype)
            has_quirk = counts[0] == 0
        else:
            result = np.asarray(self._values(np.array(a.shape[-1:]), None, dtype))
            has_nans = (selection.counts() < a.shape[-1]).reshape(a.shape[:-1])
            if has_nans.any():
                np.copyto(result, np.nan, where=has_nans)
            has_quirk = not result.ndim and has_nans
        # In these cases NumPy takes the dtype from a NaN of the input.
        result = np.asarray(result, a.dtype if has_quirk else None)
        result = result.transpose(*range(q.ndim), *(q.ndim + np.argsort(self.order)))
        if self.method == "median" and (not self.skips_nans or a.shape[-1] < _MASKED_MEDIAN):
            return result
        if self.skips_nans and q.ndim:
            return np.moveaxis(np.moveaxis(result, 0, -1).copy(), -1, 0)
        return np.asarray(result, order="C")


def _planned(
    name: str, given: Any, q: tuple[Any, ...], axis: Any, out: Any, keepdims: Any, **method: str
) -> Call:
    a, plain = host_array(given, "iuf"), getattr(np, name.removeprefix("nan"))
    # NumPy's nanquantile takes some 20 µs for each slice, so even a small call gains.
    is_slow = name.startswith("nan") and q and axis is not None and a.ndim > 1
    require_size(a.size, MIN_SIZE // 4 if is_slow else MIN_SIZE)
    fractions = host_array(q[0], "iuf") if q else np.array(0.5)
    fractions = np.asarray(fractions / 100) if name.endswith("percentile") else fractions
    if fractions.ndim > 1 or fractions.dtype.char not in "fdlq":
        raise Fallback("q has several axes, or a narrow dtype")
    if q and not _KEEPS_PRECISION_OF_Q and (a.dtype.char in "ef" or fractions.dtype != float):
        raise Fallback("this release of NumPy rounds q in its own way")
    if name == "nanmedian" and (a.dtype.char == "e" or 0 in a.strides):
        raise Fallback("NumPy's nanmedian adds in float16, or lays a broadcast array out anew")
    dtype = plain(np.zeros(1, a.dtype), *q, **method).dtype  # or NumPy refuses the arguments
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    kept = [each for each in range(a.ndim) if each not in axes]
    outer = tuple(a.shape[each] for each in kept)
    padded = tuple(1 if each in axes else n for each, n in enumerate(a.shape))
    keeps_axes = keepdims is not NO_VALUE and bool(keepdims)
    shape = fractions.shape + (padded if keeps_axes else outer)
    is_like_result = type(out) in (np.ndarray, np.memmap) and out.shape == shape
    if out is not None and not (is_like_result and out.dtype == dtype and out.flags.writeable):
        raise Fallback("out is not a writeable array of the result's shape and dtype")
    # The order within a slice does not matter, and that of memory most often spares a copy.
    inner = sorted(axes, key=lambda each: -abs(a.strides[each]))
    reference = partial(getattr(np, name), **dict(zip("q", q, strict=False)), **method)
    skips_nans, rows = name.startswith("nan"), a.transpose(*kept, *inner).reshape(*outer, -1)
    quantiles = _Quantiles(rows, fractions, method.get("method", "median"), skips_nans, reference)

    def run() -> Any:
        result = quantiles.run(dtype).reshape(shape)
        if out is None:
            return result if keeps_axes else result[()]
        out[...] = result
        return out

    return Call(Job(quantiles.selection.routine, f"{name} {a.dtype}", run))


def _function(name: str) -> Function:
    """`overwrite_input` allows what is not needed."""

    def median(
        a: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: Any = False,
        keepdims: Any = False,
    ) -> Call:
        return _planned(name, a, (), axis, out, keepdims)

    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: Any = False,
        method: str = "linear",
        keepdims: Any = False,
        *,
        weights: Any = None,
    ) -> Call:
        if weights is not None:
            raise Fallback("there is no kernel for weighted quantiles")
        return _planned(name, a, (q,), axis, out, keepdims, method=method)

    restate: Callable[..., Call] = median if name.endswith("median") else quantile
    restate.__name__ = name
    return Function(restate)


_NAMES = ("median", "quantile", "percentile", "nanmedian", "nanquantile", "nanpercentile")
median, quantile, percentile, nanmedian, nanquantile, nanpercentile = map(_function, _NAMES)
