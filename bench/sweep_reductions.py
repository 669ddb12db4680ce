"""Looks for reductions that the default engine makes slower: `python -m bench.sweep_reductions`.

A sample of loops is timed over each axis of matrices with short and long rows, in several layouts,
at the least power of two of rows for which NumPy takes 50 µs.
"""

import argparse
import itertools
import re
from functools import partial

import numpy as np

import opskit
from bench.rows import uniform
from bench.sweep import FLOOR, LEAST_TIME
from opskit.cli.timing import best_times

LOOPS = {
    "add": "dfeDFqiB?m",
    "multiply": "dfDq",
    "maximum": "dfeqhBM",
    "fmin": "d",
    "bitwise_or": "iB",
    "logical_and": "d?",
    "logical_xor": "?",
}
COLUMNS = (2, 3, 8, 20, 64, 100, 128, 200, 520, 1024, 2500, 4096)
AXES = (0, 1, None)
LAYOUTS = {
    "dense": lambda a: (a, {}),
    "strided": lambda a: (np.repeat(a, 2, axis=1)[:, ::2], {}),
    "reversed": lambda a: (a[::-1, ::-1], {}),
    "byte-swapped": lambda a: (a.astype(a.dtype.newbyteorder()), {}),
    "padded rows": lambda a: (np.concatenate([a, a[:, :5]], axis=1)[:, : a.shape[1]], {}),
    "masked": lambda a: (a, {"where": _terms("?", a.shape), "initial": a[0, 0]}),
}


def _terms(code, shape):
    if code == "?":
        return uniform("f", shape, 0, 1) < 0.99
    if code in "mM":
        return uniform("q", shape, 1, 10**6).view(f"{code}8[s]")
    return uniform(code, shape, *((0.999, 1.001) if code in "efdFD" else (1, 100)))


def _ratio(name, code, columns, axis, arrange):
    """The rows that were timed, and how many times faster opskit was."""
    rows, some = 1, _terms(code, (2**14,))
    while rows * columns < 2**24:  # NumPy's `all` may stop early at any size
        rows *= 2
        a, keywords = arrange(np.resize(some, (rows, columns)))
        calls = {
            m.__name__: partial(getattr(m, name).reduce, a, axis, **keywords) for m in (opskit, np)
        }
        if a.size > 2**10 and best_times({"numpy": calls["numpy"]}, 0)["numpy"] > LEAST_TIME:
            break
    calls["opskit"]()
    for budget in (0.0005, 0.005):  # a loss is timed again with more care
        times = best_times(calls, budget)
        if times["numpy"] >= FLOOR * times["opskit"]:
            break
    return rows, times["numpy"] / times["opskit"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help='matches "add d N x 8 axis 1 dense"')
    only, ratios = parser.parse_args().only, []
    for name, codes in LOOPS.items():
        for code, layout, axis, columns in itertools.product(codes, LAYOUTS, AXES, COLUMNS):
            label = f"{name} {code} N x {columns} axis {axis} {layout}"
            if re.search(only, label):
                rows, ratio = _ratio(name, code, columns, axis, LAYOUTS[layout])
                ratios.append(ratio)
                if ratio < FLOOR:
                    print(f"{label:<50} N = {rows:<9,} {ratio:5.2f}x", flush=True)
    slow, median = sum(ratio < FLOOR for ratio in ratios), np.median(ratios)
    print(f"{slow} of {len(ratios)} calls are below {FLOOR}x NumPy; the median is {median:.2f}x.")


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
