"""Looks for calls that the default engine makes slower: `python -m bench.sweep [PATTERN]`.

Every loop is timed in several layouts, at the least power of two for which NumPy takes 50 µs.
"""

import argparse
import re
from functools import partial

import numpy as np

import opskit
from bench.rows import uniform
from opskit.cli.timing import best_times
from opskit.kernels.record import catalogue

LEAST_TIME, FLOOR = 50e-6, 0.8


def _each(arrange):
    return lambda *operands: [arrange(x) for x in operands]


LAYOUTS = {
    "dense": _each(np.asarray),
    "strided": _each(lambda x: np.repeat(x, 2)[::2]),
    "reversed": _each(lambda x: x[::-1]),
    "byte-swapped": _each(lambda x: x.astype(x.dtype.newbyteorder())),
    "padded rows": _each(lambda x: np.repeat(x.reshape(-1, 1, 64), 2, axis=1)[:, 0]),
    "broadcast row": lambda *xs: [xs[0].reshape(-1, 512), *(x[:512] for x in xs[1:])],
    "broadcast column": lambda *xs: [xs[0].reshape(-1, 512), *(x[::512, None] for x in xs[1:])],
}


def _operand(code, size, interval, seed):
    if code == "?":
        return uniform("f", size, 0, 1, seed) < 0.5
    if code in "mM":
        return uniform("q", size, 1, 10**6, seed).view(f"{code}8[s]")
    if code in "FD":
        parts = uniform(np.finfo(code).dtype, 2 * size, *interval, seed)
        return parts.view(code)
    return uniform(code, size, *(interval if code in "efd" else (1, 7 if seed else 100)), seed)


def _ratio(name, codes, kernel, arrange):
    """The size that was timed, and how many times faster opskit was."""
    inputs, size = codes.partition("->")[0], 2**9
    intervals = kernel.domain or [(0.5, 100)] * len(inputs)
    while True:
        size *= 2
        operands = arrange(*map(_operand, inputs, [size] * 3, intervals, range(3)))
        calls = {m.__name__: partial(getattr(m, name), *operands) for m in (opskit, np)}
        if best_times({"numpy": calls["numpy"]}, 0)["numpy"] > LEAST_TIME:
            break
    calls["opskit"]()
    for budget in (0.001, 0.02):  # a loss is timed again with more care
        times = best_times(calls, budget)
        if times["numpy"] >= FLOOR * times["opskit"]:
            break
    return size, times["numpy"] / times["opskit"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help='matches "operator loop layout"')
    only, ratios = parser.parse_args().only, []
    for name, kernels in catalogue().items():
        if not isinstance(getattr(np, name, None), np.ufunc):
            continue
        for codes, kernel in kernels.items():
            for layout, arrange in LAYOUTS.items():
                label = f"{name} {codes} {layout}"
                if re.search(only, label) and (codes[1] != "-" or "broadcast" not in layout):
                    size, ratio = _ratio(name, codes, kernel, arrange)
                    ratios.append(ratio)
                    if ratio < FLOOR:
                        print(f"{label:<44} {size:>9,} {ratio:5.2f}x", flush=True)
    slow, median = sum(ratio < FLOOR for ratio in ratios), np.median(ratios)
    print(f"{slow} of {len(ratios)} calls are below {FLOOR}x NumPy; the median is {median:.2f}x.")


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
