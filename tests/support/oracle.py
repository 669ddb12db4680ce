"""Compares a call of opskit's with the same call of NumPy's."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pytest

import opskit
from opskit.kernels.installed_numpy import RELEASE


def since_numpy(major, minor):
    """Marks a test of something that older releases lack."""
    return pytest.mark.skipif((major, minor) > RELEASE, reason=f"needs NumPy {major}.{minor}")


class Outcome(NamedTuple):
    result: Any
    warnings: list
    error: Any


def outcome(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result, error = function(*args, **kwargs), None
        except (ArithmeticError, IndexError, NotImplementedError, TypeError, ValueError) as raised:
            result, error = None, (type(raised), str(raised))
    return Outcome(result, [(w.category, str(w.message)) for w in caught], error)


def _canonical_bytes(values):
    """One row of bytes for each element, with every NaN alike."""
    values = np.array(values, values.dtype.newbyteorder("="), order="C", ndmin=1).ravel()
    if values.dtype.kind in "fc":
        parts = values.view(np.finfo(values.dtype).dtype)
        parts[np.isnan(parts)] = np.nan
    return values.view("B").reshape(-1, values.itemsize)


def assert_same_bits(actual, expected, operands=()):
    """The same type, dtype, shape and bits, but for a NaN's sign and payload."""
    assert type(actual) is type(expected)
    if isinstance(expected, tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same_bits(ours, theirs, operands)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "O" or expected.dtype.char in "gG":
        np.testing.assert_array_equal(actual, expected)
        return
    wrong = np.flatnonzero((_canonical_bytes(actual) != _canonical_bytes(expected)).any(axis=1))
    columns = [
        np.broadcast_to(x, actual.shape) for x in (*operands, actual, expected) if wrong.size
    ]
    examples = [[column.flat[i] for column in columns] for i in wrong[:4]]
    assert not wrong.size, f"{wrong.size} differ; operands, ours, theirs: {examples}"


def _order(result):
    return [step for step, n in zip(result.strides, result.shape, strict=True) if n > 1]


def assert_same_outcome(ours, theirs, operands=()):
    assert ours.error == theirs.error
    if theirs.error is None:
        assert_same_bits(ours.result, theirs.result, operands)
        if isinstance(theirs.result, np.ndarray) and theirs.result.size:
            assert _order(ours.result) == _order(theirs.result)
    assert ours.warnings == theirs.warnings


def assert_matches_numpy(name, *args, **kwargs):
    """The same result, memory order, warnings and exception. Not for calls that write `out`."""
    ours, theirs = (outcome(getattr(module, name), *args, **kwargs) for module in (opskit, np))
    assert_same_outcome(ours, theirs, [x for x in args if isinstance(x, np.ndarray)])


def overflows(function, *operands):
    """For each element, whether a call on it alone raises OverflowError, as times may."""
    found = np.zeros(operands[0].size, bool)
    with np.errstate(all="ignore"):
        for at in range(found.size):
            try:
                function(*(x[at : at + 1] for x in operands))
            except OverflowError:
                found[at] = True
    return found


def error_flags(function, *args, **kwargs):
    """The floating-point error flags of a call, as NumPy numbers them."""
    seen = [0]
    with np.errstate(all="call", call=lambda _, bits: seen.append(bits), **kwargs):
        function(*args)
    return seen[-1]
