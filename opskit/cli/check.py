"""Checks and times a sample of calls: beside NumPy, and on a GPU beside the CPU and a copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import opskit
from opskit.backends.cuda.arrays import DeviceArray, cuda
from opskit.backends.cuda.elementwise import copy_to_host
from opskit.cli.timing import best_times

SHAPE, GPU_SHAPE = (1024, 1024), (4096, 4096)
QUEUED = 10  # calls on the GPU before each wait, so that it is kept busy
DIFFERENT = "DIFFERENT"


def _formula(a: Any, b: Any) -> Any:
    return np.multiply(a, 2) / np.sqrt(np.multiply(b, b) + 4.1)


_FORMULAS: dict[Any, Any] = {np: _formula, opskit: opskit.fuse(_formula)}

# Each takes NumPy or opskit, two matrices and an output. The number counts the matrices it moves.
WORK: dict[str, tuple[Callable[[Any, Any, Any, Any], Any], int]] = {
    "add": (lambda xp, a, b, out: xp.add(a, b, out=out), 3),
    "remainder": (lambda xp, a, b, out: xp.remainder(a, b, out=out), 3),
    "exp": (lambda xp, a, b, out: xp.exp(a, out=out), 2),
    "sin": (lambda xp, a, b, out: xp.sin(a, out=out), 2),
    "sum": (lambda xp, a, *_: xp.sum(a), 1),
    "std of rows": (lambda xp, a, *_: xp.std(a, axis=1), 2),
    "argmax of columns": (lambda xp, a, *_: xp.argmax(a, axis=0), 1),
    "uniform draws": (lambda xp, *x: xp.random.default_rng(0).random(None, "f", x[-1]), 1),
    "normal draws": (lambda xp, *x: xp.random.default_rng(0).standard_normal(None, "f", x[-1]), 1),
    "a fused formula": (lambda xp, a, b, _: _FORMULAS[xp](a, b), 3),
}


def _verdict(name: str, ours: np.ndarray, theirs: np.ndarray) -> str:
    if ours.tobytes() == theirs.tobytes():
        return "same bits"
    if name.endswith("draws"):  # which come from another stream than NumPy's
        ours, theirs = (np.quantile(x, np.arange(1, 10) / 10) for x in (ours, theirs))
        return "same deciles" if np.allclose(ours, theirs, 0, 0.01) else DIFFERENT
    is_exact = name in ("add", "remainder", "argmax of columns", "a fused formula")
    return "within 1e-6" if not is_exact and np.allclose(ours, theirs, 1e-6, 0) else DIFFERENT


def _on_cpu(name: str, arrays: list[np.ndarray]) -> tuple[str, str]:
    calls = {xp.__name__: partial(WORK[name][0], xp, *arrays) for xp in (opskit, np)}
    verdict = _verdict(name, *(np.array(call()) for call in calls.values()))
    times = best_times(calls, 0.05)
    return verdict, f"{times['numpy'] / times['opskit']:6.1f}x NumPy"


def _queued(call: Callable[[], object]) -> None:
    for _ in range(QUEUED):
        call()
    cuda.stream().synchronize()


def _on_gpu(name: str, arrays: list[np.ndarray]) -> tuple[str, str]:
    (work, matrices), stream = WORK[name], cuda.stream()
    moved = [stream.numba_array(x.shape, x.dtype, x.strides) for x in arrays]
    places = [DeviceArray(x).address for x in moved]
    for place, values in zip(places, arrays, strict=True):
        stream.upload(place, values)
    call = partial(work, opskit, *moved)
    found = copy_to_host(DeviceArray(call()))
    with opskit.options(engine="serial"):
        is_same = found.tobytes() == work(opskit, *arrays).tobytes()
    ends = places[-1], places[0], arrays[0].nbytes, stream.handle
    calls = {"opskit": call, "copy": partial(cuda.driver.cuMemcpyDtoDAsync, *ends)}
    with np.errstate(all="ignore"), stream.device.current():  # or each call would wait
        times = best_times({key: partial(_queued, x) for key, x in calls.items()}, 0.02)
    share = matrices * times["copy"] / (2 * times["opskit"])
    speed = f"{times['opskit'] / QUEUED * 1e6:6.0f} µs  {share:4.0%} of a copy's bandwidth"
    return "same bits" if is_same else DIFFERENT, speed


def _table(title: str, shape: tuple[int, int], row: Callable[..., tuple[str, str]]) -> int:
    """Returns how many results differ."""
    print(f"\n{title}, on float32 matrices of {shape[0]} x {shape[1]}:\n")
    arrays, wrong = list(np.random.default_rng(0).uniform(1, 50, (3, *shape)).astype("f")), 0
    for number, name in enumerate(WORK, 1):
        print(f"[{number:2}/{len(WORK)}] {name:<19}", end="", flush=True)
        verdict, speed = row(name, arrays)
        print(f"{verdict:<14}{speed}")
        wrong += verdict == DIFFERENT
    return wrong


def check() -> int:
    print("A kernel is compiled on first use, in about a second, and then cached.")
    wrong = _table(f"opskit {opskit.__version__} beside NumPy {np.__version__}", SHAPE, _on_cpu)
    try:
        gpu = cuda.stream().device.name
    except (ImportError, RuntimeError) as why:
        print(f"\nNo GPU is checked, because {why}.")
    else:
        wrong += _table(f"{gpu} beside the CPU", GPU_SHAPE, _on_gpu)
    print(f"\n{wrong} results differ." if wrong else "\nEvery result is right.")
    return 1 if wrong else 0
