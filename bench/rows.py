"""What the benchmark is made of, and how a ufunc is put to each peer."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

import opskit

SIZES = (2**17, 2**23)
RIVALS = ("torch", "jax", "numexpr", "bottleneck", "numbagg")
left_out: set[str] = set()


@dataclass
class Contest:
    """The same work as done by "opskit", by "numpy" and by any other peers."""

    calls: dict[str, Callable[[], Any]]
    bytes_moved: int = 0
    tolerance: float | None = 0  # relative, between opskit and NumPy; None if they are not to agree
    # Timed beside the peers, but not among them: the pace that the machine allows.
    yardsticks: dict[str, Callable[[], Any]] = field(default_factory=dict)
    timer: Callable[[dict], dict[str, float]] | None = None  # where the least time would mislead


@dataclass(frozen=True)
class Row:
    name: str
    size: int
    prepare: Callable[[int], Contest]  # from the size; called only if the row runs
    over_numpy: float | None = None  # the targets
    over_best: float | None = None


@dataclass(frozen=True)
class Suite:
    title: str
    rows: Sequence[Row] = field(repr=False)
    mean_over_numpy: float | None = None  # the targets for geometric means
    mean_over_best: float | None = None
    about: str = ""  # for the manual
    with_memory: bool = False


@dataclass(frozen=True)
class Listing:
    """A short table that compares no peers. The manual shows all of it."""

    title: str
    about: str
    measure: Callable[[], list[dict[str, str]]]  # each row's cells, by their headings


@cache
def peer(name: str) -> Any:
    """The module, or None if it is left out or not installed."""
    is_there = name not in left_out and importlib.util.find_spec(name)
    return importlib.import_module(name) if is_there else None


def uniform(dtype: Any, size: Any, low: float, high: float, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "iu":
        return rng.integers(int(low), int(high), size, dtype)
    return rng.uniform(low, high, size).astype(dtype, copy=False)


# Where a peer's name for a ufunc is not NumPy's.
_TORCH = {"power": "pow", "rint": "round", "invert": "bitwise_not", "equal": "eq"}
_TORCH |= {f"{side}_shift": f"bitwise_{side}_shift" for side in ("left", "right")}
_NUMEXPR = {
    "add": "x + y",
    "subtract": "x - y",
    "multiply": "x * y",
    "divide": "x / y",
    "floor_divide": "x // y",
    "remainder": "x % y",
    "power": "x ** y",
    "less": "x < y",
    "left_shift": "x << y",
    "right_shift": "x >> y",
    "absolute": "abs(x)",
    "rint": "round(x)",
}


def torch_function(name: str) -> Any:
    torch = peer("torch")
    return torch and getattr(torch, _TORCH.get(name, name), None)


def torch_call(name: str, operands: Sequence[Any], out: np.ndarray) -> Callable[[], Any] | None:
    torch, function = peer("torch"), torch_function(name)
    if not function:
        return None
    tensors = [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in operands]
    result = torch.from_numpy(out)
    return lambda: function(*tensors, out=result)


def numexpr_call(name: str, operands: Sequence[Any], out: np.ndarray) -> Callable[[], Any] | None:
    numexpr, names = peer("numexpr"), dict(zip("xy", operands, strict=False))
    formula = _NUMEXPR.get(name, f"{name}({', '.join(names)})")
    return numexpr and (lambda: numexpr.evaluate(formula, names, out=out, casting="unsafe"))


def _supported(call: Callable[[], Any] | None) -> bool:
    if call is None:
        return False
    try:
        call()
    except (KeyError, NotImplementedError, RuntimeError, TypeError, ValueError):
        return False
    return True


def ufunc_contest(name: str, *operands: Any, tolerance: float = 0, peers: bool = True) -> Contest:
    """A call with `out=`, by opskit, NumPy and each installed peer that has the operator."""
    first = [x[:1] if np.ndim(x) else x for x in operands]
    sample = getattr(np, name)(*first)
    out = np.ones(np.broadcast(*operands).shape, sample.dtype)
    calls = {m.__name__: partial(getattr(m, name), *operands, out=out) for m in (opskit, np)}
    if peers:
        offered = {"torch": torch_call, "numexpr": numexpr_call}
        for label, make in offered.items():
            if _supported(make(name, first, sample)):
                calls[label] = make(name, operands, out)
    moved = sum(x.nbytes for x in (*operands, out) if isinstance(x, np.ndarray))
    return Contest(calls, moved, tolerance)
