"""Inputs that find bugs: special values, random bits and awkward layouts."""

import itertools

import numpy as np


def specials(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "mM":
        return specials("q").view(dtype)
    if dtype.kind == "c":
        parts = [0.0, -0.0, 1.0, -2.5, 3.0, np.inf, -np.inf, np.nan]
        return np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [0, info.smallest_subnormal, 3 * info.smallest_subnormal, info.smallest_normal]
        sizes += [info.eps, 0.1, 0.5, 1 - info.epsneg, 1, 1.5, 2, 2.5, 3, 6, 7, 100]
        sizes += [0.25 / info.eps, 1 / info.eps, 2 / info.eps, info.max / 2, info.max, np.inf]
        return np.array([*sizes, *(-np.array(sizes, dtype)), np.nan], dtype)
    info = np.iinfo(dtype)
    edges = [2**power + step for power in (7, 15, 24, 31, 49, 50, 53, 62) for step in (-1, 0, 1)]
    sizes = [0, 1, 2, 3, 7, 8, 10, 31, 32, 63, 64, *edges, info.max - 1, info.max]
    values = {*sizes, *(-size for size in sizes), info.min}
    return np.array(sorted(value for value in values if info.min <= value <= info.max), dtype)


def random_bits(dtype, size, rng):
    """Any value at all, but for signalling NaNs."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(size) < 0.5
    values = np.frombuffer(bytearray(rng.bytes(size * dtype.itemsize)), dtype)
    if dtype.kind in "fc":
        parts = values.view(np.finfo(dtype).dtype)
        parts[np.isnan(parts)] = np.nan
    return values


def ordinary(dtype, size, rng):
    """Values of many magnitudes, none extreme."""
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        return (ordinary("d", size, rng) + 1j * ordinary("d", size, rng)).astype(dtype)
    if dtype.kind == "f":
        return (rng.normal(size=size) * 10 ** rng.uniform(-2, 2, size)).astype(dtype)
    if dtype.kind in "mM":
        return ordinary("q", size, rng).view(dtype)
    values = random_bits(dtype, size, rng)
    if dtype.kind == "b":
        return values
    return values >> rng.integers(16 * (dtype.itemsize == 8), 8 * dtype.itemsize - 2, size, dtype)


def combinations(*dtypes):
    """Every tuple of special values, as one array for each operand."""
    return [grid.ravel() for grid in np.meshgrid(*map(specials, dtypes), indexing="ij")]


def _unaligned(a):
    moved = np.zeros(a.nbytes + 1, "B")[1:].view(a.dtype).reshape(a.shape)
    moved[...] = a
    return moved


def _spaced(a):
    spaced = np.zeros([2 * n + 1 for n in a.shape], a.dtype)[(..., *[slice(1, None, 2)] * a.ndim)]
    spaced[...] = a
    return spaced


def _padded(a):
    padded = np.zeros([n + 1 for n in a.shape], a.dtype)[(..., *[slice(1, None)] * a.ndim)]
    padded[...] = a
    return padded


# Each gives an equal, writable array that lies differently in memory.
LAYOUTS = {
    "dense": np.copy,
    "fortran": lambda a: a.copy("F"),
    "reversed": lambda a: np.flip(np.flip(a).copy()) if a.ndim else a.copy(),
    "spaced": _spaced,
    "padded": _padded,
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": _unaligned,
}
