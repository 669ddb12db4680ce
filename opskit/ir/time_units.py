"""The ratios between units of time."""

from fractions import Fraction

import numpy as np

from opskit.ir.graph import NoKernelError

_DAY = 24 * 60 * 60
_YEAR = Fraction(400 * 365 + 97, 400) * _DAY  # the Gregorian mean, which timedelta64 uses
_SECONDS: dict[str, Fraction | int] = {"Y": _YEAR, "M": _YEAR / 12, "W": 7 * _DAY, "D": _DAY}
_SECONDS |= {"h": 60 * 60, "m": 60} | {
    unit: Fraction(1, 1000**power)
    for power, unit in enumerate(["s", "ms", "us", "ns", "ps", "fs", "as"])
}


def unit_ratio(source: np.dtype, target: np.dtype) -> Fraction:
    """What a cast between two time dtypes multiplies the count by."""
    (old, old_count), (new, new_count) = np.datetime_data(source), np.datetime_data(target)
    if source.kind != target.kind:  # NumPy keeps the count, whatever the units
        return Fraction(1)
    if source.kind == "M" and {old, new} & {"Y", "M", "generic"}:
        raise NoKernelError(f"the cast from {source} to {target} needs NumPy's calendar")
    np.empty(0, source).astype(target)  # refuses units that are too far apart
    if "generic" in (old, new):
        return Fraction(1)
    ratio = Fraction(_SECONDS[old] * old_count, _SECONDS[new] * new_count)
    if max(ratio.as_integer_ratio()) >= 2**63:
        raise NoKernelError(f"the ratio of {source} to {target} is beyond int64")
    return ratio
