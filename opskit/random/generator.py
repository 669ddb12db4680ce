"""The generator's draws, with the signatures of NumPy's."""

from collections.abc import MutableSequence
from typing import Any

import numpy as np

from opskit.random import distributions, recipes, sampling
from opskit.random.deferred import elementwise
from opskit.random.stream import Stream, check_out, destination, shape_of


class Generator(Stream):
    """Random numbers that depend only on the seed, the call's position and the element's index.

    `seed` is what `numpy.random.SeedSequence` takes, or one of those. Every draw takes one
    position, whatever its size. Threads may share a generator.

    With `chunks`, a draw is a lazy Dask array of the numbers that it would have had in memory.
    """

    @elementwise
    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = np.int64,
        endpoint: bool = False,
        *,
        out: Any = None,
        chunks: Any = None,
    ) -> Any:
        """Integers from `low` up to `high`, or from 0 up to `low`, each equally likely.

        `high` itself is drawn only with `endpoint`. The bounds may be arrays.
        """
        kind = np.dtype(dtype)
        if kind.kind not in "biu":
            raise TypeError(f"dtype must be bool or an integer type, not {kind}")
        if (size := shape_of(size)) and 0 in size:
            low, high = 0, 1  # NumPy draws nothing from any range
        recipe = recipes.integers(low, high, kind, bool(endpoint))
        return self._draw(recipe, size, out, chunks, unwrap=dtype is int or dtype is bool)

    def random_(self, a: Any, low: Any = None, high: Any = None) -> Any:
        """Fill `a` with integers from `low` up to `high`, or from 0 up to `low`, and return it.

        With no bounds they go from 0 to the last consecutive integer that the dtype holds,
        inclusive: its maximum, or 2**p for a float with p significand bits.
        """
        dtype = destination(a).dtype
        if low is None:
            low, high = 0, recipes.whole_range(dtype)[1] + 1 if high is None else high
        return self._draw(recipes.integers(low, high, dtype, False), None, a, None)

    @elementwise
    def random(
        self, size: Any = None, dtype: Any = np.float64, out: Any = None, *, chunks: Any = None
    ) -> Any:
        """Floats in [0, 1): multiples of 2**-53, or of 2**-24 in float32."""
        return self._draw(recipes.fractions(np.dtype(dtype)), size, out, chunks)

    @elementwise
    def uniform(
        self,
        low: Any = 0.0,
        high: Any = 1.0,
        size: Any = None,
        dtype: Any = np.float64,
        *,
        out: Any = None,
        chunks: Any = None,
    ) -> Any:
        """Floats in [low, high). The bounds may be arrays, and are first rounded to `dtype`."""
        return self._draw(recipes.uniform(low, high, np.dtype(dtype)), size, out, chunks)

    @elementwise
    def standard_normal(
        self, size: Any = None, dtype: Any = np.float64, out: Any = None, *, chunks: Any = None
    ) -> Any:
        """Normal variates of mean 0 and deviation 1, in float64 or float32."""
        return self._draw(distributions.standard("standard_normal", dtype), size, out, chunks)

    @elementwise
    def normal(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        size: Any = None,
        *,
        out: Any = None,
        chunks: Any = None,
    ) -> Any:
        """`loc + scale * standard_normal`."""
        return self._draw(distributions.normal("normal", loc, scale), size, out, chunks)

    @elementwise
    def lognormal(
        self,
        mean: Any = 0.0,
        sigma: Any = 1.0,
        size: Any = None,
        *,
        out: Any = None,
        chunks: Any = None,
    ) -> Any:
        """`exp(mean + sigma * standard_normal)`."""
        return self._draw(distributions.normal("lognormal", mean, sigma), size, out, chunks)

    @elementwise
    def standard_exponential(
        self,
        size: Any = None,
        dtype: Any = np.float64,
        method: str = "zig",
        out: Any = None,
        *,
        chunks: Any = None,
    ) -> Any:
        """Exponential variates of mean 1, in float64 or float32. `method` changes nothing."""
        return self._draw(distributions.standard("standard_exponential", dtype), size, out, chunks)

    @elementwise
    def exponential(
        self, scale: Any = 1.0, size: Any = None, *, out: Any = None, chunks: Any = None
    ) -> Any:
        """`scale * standard_exponential`."""
        return self._draw(distributions.exponential(scale), size, out, chunks)

    @elementwise
    def standard_gamma(
        self,
        shape: Any,
        size: Any = None,
        dtype: Any = np.float64,
        out: Any = None,
        *,
        chunks: Any = None,
    ) -> Any:
        """Gamma variates of scale 1, in float64 or float32."""
        return self._draw(distributions.gamma(shape, 1.0, dtype), size, out, chunks)

    @elementwise
    def gamma(
        self, shape: Any, scale: Any = 1.0, size: Any = None, *, out: Any = None, chunks: Any = None
    ) -> Any:
        """`scale * standard_gamma(shape)`."""
        return self._draw(distributions.gamma(shape, scale), size, out, chunks)

    @elementwise
    def beta(self, a: Any, b: Any, size: Any = None, *, out: Any = None, chunks: Any = None) -> Any:
        """Beta variates, in [0, 1]."""
        return self._draw(distributions.beta(a, b), size, out, chunks)

    @elementwise
    def chisquare(self, df: Any, size: Any = None, *, out: Any = None, chunks: Any = None) -> Any:
        """`2 * standard_gamma(df / 2)`."""
        return self._draw(distributions.with_degrees("chisquare", df), size, out, chunks)

    @elementwise
    def standard_t(self, df: Any, size: Any = None, *, out: Any = None, chunks: Any = None) -> Any:
        """Student's variates with `df` degrees of freedom."""
        return self._draw(distributions.with_degrees("standard_t", df), size, out, chunks)

    @elementwise
    def poisson(
        self, lam: Any = 1.0, size: Any = None, *, out: Any = None, chunks: Any = None
    ) -> Any:
        """Poisson counts of mean `lam`, in int64."""
        return self._draw(distributions.poisson(lam), size, out, chunks)

    @elementwise
    def binomial(
        self, n: Any, p: Any, size: Any = None, *, out: Any = None, chunks: Any = None
    ) -> Any:
        """The successes in `n` trials of probability `p`, in int64."""
        return self._draw(distributions.binomial(n, p), size, out, chunks)

    def permutation(self, x: Any, axis: int = 0) -> np.ndarray:
        """A copy of `x` shuffled along `axis`, or a shuffled `arange(x)` for an integer."""
        if isinstance(x, int | np.integer):
            return self.choice(x, max(int(x), 0), replace=False)
        self.shuffle(items := np.array(x, order="C"), axis)
        return items

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Reorder an array along `axis`, or a mutable sequence. Every order is equally likely."""
        if isinstance(x, np.ndarray):
            items = x.swapaxes(0, np.lib.array_utils.normalize_axis_index(axis, x.ndim))
            if not x.flags.writeable:
                raise ValueError("array is read-only")
            with self._next_call() as stream:
                sampling.shuffle(items, stream)
        elif not isinstance(x, MutableSequence):
            raise TypeError(f"x must be an ndarray or a mutable sequence, not {type(x).__name__}")
        elif axis != 0:
            raise NotImplementedError("Axis argument is only supported on ndarray objects")
        else:
            self.shuffle(items := np.fromiter(x, object, len(x)))
            if type(x) is list:
                x[:] = items.tolist()
            else:  # a deque, for one, takes no slice
                for index, item in enumerate(items):
                    x[index] = item

    def choice(
        self,
        a: Any,
        size: Any = None,
        replace: bool = True,
        p: Any = None,
        axis: int = 0,
        shuffle: bool = True,
        *,
        out: Any = None,
        chunks: Any = None,
    ) -> Any:
        """A sample of `a` along `axis`, or of `arange(a)`, with probabilities `p` or equal ones.

        A sample without replacement is in the order of drawing, whatever `shuffle` says.
        """
        population, shape = sampling.population_of(a, axis), shape_of(size)
        before, after = population.other_axes
        if out is not None:
            if not isinstance(target := destination(out), np.ndarray):
                raise TypeError("choice fills only an array on the host")
            check_out(target, population.dtype, chunks)
            shape = out.shape[len(before) : out.ndim - len(after)] if shape is None else shape
            if (whole := before + shape + after) != out.shape:
                raise ValueError(f"the sample has shape {whole}, but out has {out.shape}")
        choice = sampling.Choice(population, shape or (), replace, p)
        with self._next_call() as stream:
            if chunks is not None:
                from opskit.random.chunked import choose_lazily  # loads Dask

                return choose_lazily(choice, chunks, stream)
            sample = choice.population.pick(choice.numbers(stream))
        if out is not None:
            target[...] = sample
            return out
        if size is None and not sample.ndim:
            return sample.item() if population.items is None else sample[()]
        return sample


Generator.__module__ = "opskit.random"  # the name that pickles keep


def default_rng(seed: Any = None) -> Generator:
    """`Generator(seed)`, or `seed` itself if it is a Generator already."""
    return seed if isinstance(seed, Generator) else Generator(seed)
