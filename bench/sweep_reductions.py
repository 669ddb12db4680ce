"""Looks for reductions that the default engine makes slower: `python -m bench.sweep_reductions`.

A sample of loops is timed over each axis of matrices with short and long rows, in several layouts,
with the rows doubled until NumPy takes `--least` µs.
"""

import argparse
import itertools
import random
import re
from functools import partial

import numpy as np

import opskit
from bench.rows import uniform
from bench.sweep import FLOOR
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
    "keyword": lambda a: (a, {"out": ...}),
    "masked": lambda a: (a, {"where": _terms("?", a.shape), "initial": a[0, 0]}),
}


def _terms(code, shape):
    if code == "?":
        return uniform("f", shape, 0, 1) < 0.99
    if code in "mM":
        return uniform("q", shape, 1, 10**6).view(f"{code}8[s]")
    return uniform(code, shape, *((0.999, 1.001) if code in "efdFD" else (1, 100)))


def _calls(name, code, columns, axis, arrange, least):
    """The number of rows and each library's call, or None: NumPy's `all` may stop early."""
    rows, some = max(2, 2**11 // columns), _terms(code, (2**14,))
    while rows * columns <= 2**24:
        a, keywords = arrange(np.resize(some, (rows, columns)))
        calls = {
            m.__name__: partial(getattr(m, name).reduce, a, axis, **keywords) for m in (opskit, np)
        }
        time = best_times({"numpy": calls["numpy"]}, 3e-4, 2, rests=False)["numpy"]
        if time > least:
            return rows, calls
        rows *= 8 if 8 * time < least else 2
    return None


def _ratio(calls):
    """How many times faster opskit is. A loss is timed again with more care."""
    calls["opskit"]()
    for budget, rounds in ((0, 2), (0.001, 4), (0.002, 16)):
        times = best_times(calls, budget, rounds, rests=False)
        if times["numpy"] >= FLOOR * times["opskit"]:
            break
    return times["numpy"] / times["opskit"]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.sweep_reductions", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help='matches "add d N x 8 axis 1 dense"')
    parser.add_argument("--least", type=float, default=50, help="NumPy's time for a call, in µs")
    parser.add_argument("--share", type=float, default=1, help="time this share of the calls")
    args, ratios, draw = parser.parse_args(), [], random.Random(0).random
    for name, codes in LOOPS.items():
        for code, layout, axis, columns in itertools.product(codes, LAYOUTS, AXES, COLUMNS):
            label = f"{name} {code} N x {columns} axis {axis} {layout}"
            if not (re.search(args.only, label) and draw() < args.share):
                continue
            if sized := _calls(name, code, columns, axis, LAYOUTS[layout], args.least * 1e-6):
                rows, calls = sized
                ratios.append(_ratio(calls))
                if ratios[-1] < FLOOR:
                    print(f"{label:<50} N = {rows:<9,} {ratios[-1]:5.2f}x", flush=True)
    slow, median = sum(ratio < FLOOR for ratio in ratios), np.median(ratios)
    print(f"{slow} of {len(ratios)} calls are below {FLOOR}x NumPy; the median is {median:.2f}x.")


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
