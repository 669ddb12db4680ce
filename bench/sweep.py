"""Looks for calls that the default engine makes slower: `python -m bench.sweep [PATTERN]`.

Every loop is timed in each manner, at the least power of two for which NumPy takes `--least` µs.
"""

import argparse
import itertools
import random
import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

import opskit
from bench.rows import uniform
from opskit.cli.timing import best_times
from opskit.kernels.record import Kernel, catalogue

FLOOR = 0.8
Call = Callable[[Any], Any]  # of NumPy's ufunc or opskit's operator
Manner = Callable[..., Call]  # from dense operands


def _call(*operands: Any, **keywords: Any) -> Call:
    return lambda operator: operator(*operands, **keywords)


def _each(arrange: Callable[[np.ndarray], np.ndarray]) -> Manner:
    return lambda *operands: _call(*map(arrange, operands))


def _unaligned(x: np.ndarray) -> np.ndarray:
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1)


def _new_sizes(*operands: np.ndarray) -> Call:
    cuts = itertools.cycle(range(1, operands[0].size // 16))

    def call(operator: Any) -> Any:
        cut = next(cuts)
        return operator(*[x[cut:] for x in operands])

    return call


def _in_place(*operands: np.ndarray) -> Call:
    """The first operand is restored each time, or it would drift to zero or infinity."""
    work = operands[0].copy()

    def call(operator: Any) -> Any:
        work[:] = operands[0]
        return operator(work, *operands[1:], out=work)

    return call


def _masked(*operands: np.ndarray) -> Call:
    mask = np.arange(operands[0].size) & 1024 == 0  # long runs suit NumPy best
    return _call(*operands, where=mask, out=operands[0].copy())


MANNERS: dict[str, Manner] = {
    "dense": _call,
    "new sizes": _new_sizes,
    "keyword": partial(_call, casting="safe"),
    "subclass": _each(lambda x: x.view(np.memmap)),
    "strided": _each(lambda x: np.repeat(x, 2)[::2]),
    "column": _each(lambda x: np.repeat(x, 5)[::5]),
    "reversed": _each(lambda x: x[::-1]),
    "byte-swapped": _each(lambda x: x.astype(x.dtype.newbyteorder())),
    "unaligned": _each(_unaligned),
    "padded rows": _each(lambda x: np.repeat(x.reshape(-1, 1, 64), 2, axis=1)[:, 0]),
}
OF_TWO_INPUTS: dict[str, Manner] = {
    "scalar": lambda x, y: _call(x, y[0]),
    "broadcast row": lambda x, y: _call(x.reshape(-1, 512), y[:512]),
    "broadcast column": lambda x, y: _call(x.reshape(-1, 512), y[::512, None]),
    "three columns": lambda x, y: _call(x[: x.size // 3 * 3].reshape(-1, 3), y[:3]),
    "transposed": lambda x, y: _call(x.reshape(-1, 128), y.reshape(128, -1).T),
}
INTO_THE_FIRST_DTYPE: dict[str, Manner] = {"in place": _in_place, "where": _masked}


@lru_cache(64)
def _operand(code: str, size: int, interval: tuple[float, float], seed: int) -> np.ndarray:
    if code == "?":
        return uniform("f", size, 0, 1, seed) < 0.5
    if code in "mM":
        return uniform("q", size, 1, 10**6, seed).view(f"{code}8[s]")
    if code in "FD":
        return uniform(np.finfo(code).dtype, 2 * size, *interval, seed).view(code)
    return uniform(code, size, *(interval if code in "efd" else (1, 7 if seed else 100)), seed)


def _sized(name: str, codes: str, kernel: Kernel, manner: Manner, least: float) -> tuple[int, Call]:
    inputs, size = codes.partition("->")[0], 2**10
    intervals = kernel.domain or [(0.5, 100)] * len(inputs)
    while True:
        call = manner(*map(_operand, inputs, [size] * 2, intervals, range(2)))
        time = best_times({"numpy": partial(call, getattr(np, name))}, 3e-4, 2, rests=False)[
            "numpy"
        ]
        if time > least:
            return size, call
        size *= 8 if 8 * time < least else 2


def _ratio(name: str, call: Call) -> float:
    """How many times faster opskit is. A loss is timed again with more care."""
    calls = {m.__name__: partial(call, getattr(m, name)) for m in (opskit, np)}
    calls["opskit"]()
    for budget, rounds in ((0, 2), (0.002, 4), (0.005, 16)):
        times = best_times(calls, budget, rounds, rests=False)
        if times["numpy"] >= FLOOR * times["opskit"]:
            break
    return times["numpy"] / times["opskit"]


def _cases() -> Iterator[tuple[str, str, Kernel, str, Manner]]:
    for name, record in catalogue().items():
        if isinstance(ufunc := getattr(np, name, None), np.ufunc):
            for codes, kernel in record.kernels.items():
                manners = MANNERS | (OF_TWO_INPUTS if ufunc.nin == 2 else {})
                manners |= INTO_THE_FIRST_DTYPE if codes.endswith(f">{codes[0]}") else {}
                yield from ((name, codes, kernel, *each) for each in manners.items())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help='matches "operator loop manner"')
    parser.add_argument("--least", type=float, default=50, help="NumPy's time for a call, in µs")
    parser.add_argument("--share", type=float, default=1, help="time this share of the calls")
    args, ratios, draw = parser.parse_args(), [], random.Random(0).random
    for name, codes, kernel, title, manner in _cases():
        label = f"{name} {codes} {title}"
        if re.search(args.only, label) and draw() < args.share:
            size, call = _sized(name, codes, kernel, manner, args.least * 1e-6)
            ratios.append(_ratio(name, call))
            if ratios[-1] < FLOOR:
                engine = call(partial(opskit.explain, getattr(opskit, name))).engine
                print(f"{label:<44} {size:>10,} {ratios[-1]:5.2f}x  {engine}", flush=True)
    slow, median = sum(ratio < FLOOR for ratio in ratios), np.median(ratios)
    print(f"{slow} of {len(ratios)} calls are below {FLOOR}x NumPy; the median is {median:.2f}x.")


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
