"""Checks a few operators against NumPy, and prints their speed-ups on this machine."""

from functools import partial
from itertools import product

import numpy as np

import opskit
from opskit.cli.timing import best_times

SIZE = 2**20
WORK = [
    *product(("remainder", "floor_divide", "fmod"), ("f8", "f4", "i4", "i8")),
    *product(("divmod", "nextafter", "divide"), ("f8",)),
]


def _operands(dtype: str) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.uniform(-1e6, 1e6, SIZE)
    y = rng.uniform(1, 1e3, SIZE) * rng.choice([-1, 1], SIZE)
    return [x.astype(dtype), y.astype(dtype)]


def check() -> int:
    print(f"opskit {opskit.__version__} beside NumPy {np.__version__}, on {SIZE:,} elements.")
    print("A kernel is compiled on first use, in about a third of a second, and then cached.\n")
    wrong = 0
    for number, (name, dtype) in enumerate(WORK, 1):
        print(f"[{number:2}/{len(WORK)}] {name:<12} {np.dtype(dtype).name:<8}", end="", flush=True)
        ours, theirs, operands = getattr(opskit, name), getattr(np, name), _operands(dtype)
        out = theirs(*operands)
        same = np.array(ours(*operands)).tobytes() == np.array(out).tobytes()
        wrong += not same
        calls = {m.__name__: partial(getattr(m, name), *operands, out=out) for m in (opskit, np)}
        times, engine = best_times(calls, 0.05), opskit.explain(ours, *operands).engine
        verdict = "same bits" if same else "DIFFERENT BITS"
        print(f"  {verdict}  {times['numpy'] / times['opskit']:6.1f}x NumPy  {engine}")
    print(f"\n{wrong} results differ from NumPy's." if wrong else "\nEvery result is NumPy's.")
    return 1 if wrong else 0
