"""Times opskit on the GPU with device events, beside CuPy, PyTorch and a device-to-device copy.

Everything runs on the default stream, and the peers work on the same memory as opskit.
"""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

import opskit
from bench.results import print_columns
from bench.rows import Contest, Row, peer, torch_function, uniform
from opskit.backends.cuda import driver as cuda
from opskit.backends.cuda.arrays import as_operand

SIZE = 2**27
PERIOD = 2**20  # the operands repeat, so that the host need not hold them
ROUNDS, CALLS = 3, 10
GOALS = {"copy": 0.85, "cupy": 0.9}  # of their bandwidth, for the dtypes below
GOAL_DTYPES = ("float32", "float64", "int32")
HOST_GOAL = 100e-6
HEADINGS = ("Work", "Elements", "opskit", "Copy", "CuPy", "PyTorch", "Host", "GB/s", "Short of")

EVERY_DTYPE = ("add", "divide", "floor_divide", "fmod", "remainder")
FLOATS_ONLY = {"multiply": 0, "nextafter": 0, "exp": 1e-6, "log": 1e-6, "sin": 1e-6}  # tolerances
STATISTICS = ("mean", "var", "nanmean", "argmax")
ROW = 1024


def _torch() -> Any:
    torch = peer("torch")
    return torch if torch and torch.cuda.is_available() else None


def empty(dtype: Any, size: int) -> Any:
    """A CuPy array if CuPy is installed, or else Numba's."""
    dtype, cupy = np.dtype(dtype), peer("cupy")
    if cupy:
        return cupy.empty(size, dtype)
    return cuda.stream().numba_array((size,), dtype, (dtype.itemsize,))


def _address(array: Any) -> int:
    return array.__cuda_array_interface__["data"][0]


@lru_cache(2)
def operand(dtype: str, size: int, low: float, high: float) -> tuple[np.ndarray, Any]:
    """One period on the host, and the whole on the device."""
    values, array = uniform(dtype, min(size, PERIOD), low, high), empty(dtype, size)
    for start in range(0, size, values.size):
        cuda.stream().upload(_address(array) + start * values.itemsize, values)
    return values, array


def _check(out: Any, expected: np.ndarray, tolerance: float) -> None:
    """A wrong answer must not post a time. The last period is compared."""
    found, skipped = np.empty_like(expected), as_operand(out).size - expected.size
    cuda.stream().download(found, _address(out) + skipped * expected.itemsize)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def _tensors(*arrays: Any) -> list[Any]:
    return [_torch().as_tensor(array, device="cuda") for array in arrays]


def ufunc_contest(name: str, dtype: str, tolerance: float, size: int) -> Contest:
    ufunc, ranges = getattr(np, name), [(-1000, 1000), (1, 50)]
    values, arrays = zip(*(operand(dtype, size, *r) for r in ranges[-ufunc.nin :]), strict=True)
    expected = ufunc(*values)
    out = empty(expected.dtype, size)
    calls = {"opskit": partial(getattr(opskit, name), *arrays, out=out)}
    calls["opskit"]()
    _check(out, expected, tolerance)
    if cupy := peer("cupy"):
        calls["cupy"] = partial(getattr(cupy, name), *arrays, out=out)
    if _torch():
        *tensors, result = _tensors(*arrays, out)
        calls["torch"] = partial(torch_function(name), *tensors, out=result)
    return Contest(calls, size * sum(x.itemsize for x in (*values, expected)))


def formula(a: Any, b: Any) -> Any:
    return (2 * a + 3 * b) / (a * b + 4.1)


def fused_contest(dtype: str, size: int) -> Contest:
    (a, x), (b, y) = operand(dtype, size, -1000, 1000), operand(dtype, size, 1, 50)
    calls = {"opskit": partial(opskit.fuse(formula), x, y)}
    _check(calls["opskit"](), formula(a, b), 0)
    if cupy := peer("cupy"):
        calls["cupy"] = partial(cupy.fuse(formula), x, y)
    if _torch():
        calls["torch"] = partial(formula, *_tensors(x, y))
    return Contest(calls, 3 * size * a.itemsize)


def standardised(x: Any) -> Any:
    rows = x.reshape(-1, ROW)
    return (rows - rows.mean(axis=1, keepdims=True)) / rows.std(axis=1, keepdims=True)


def stencil(x: Any) -> Any:
    return x[:-2] - 2 * x[1:-1] + x[2:]


def program_contest(function: Callable[[Any], Any], dtype: str, size: int) -> Contest:
    """The peers run the same function unfused. PyTorch's `std` differs only in its divisor."""
    a, x = operand(dtype, size, -1000, 1000)
    calls = {"opskit": partial(opskit.fuse(function), x)}
    _check(calls["opskit"](), function(a).ravel(), 1e-4)
    if peer("cupy"):
        calls["cupy"] = partial(function, x)
    if _torch():
        calls["torch"] = partial(function, *_tensors(x))
    return Contest(calls, 2 * size * a.itemsize)


def statistic_contest(name: str, dtype: str, size: int) -> Contest:
    """Every period is the same, so the whole has the statistics of one."""
    a, x = operand(dtype, size, 1, 50)
    calls = {"opskit": partial(getattr(opskit, name), x)}
    _check(calls["opskit"](), np.array([getattr(np, name)(a)]), 1e-4)
    if cupy := peer("cupy"):
        calls["cupy"] = partial(getattr(cupy, name), x)
    if _torch():
        calls["torch"] = partial(getattr(_torch(), name), *_tensors(x))
    return Contest(calls, size * a.itemsize)


def normal_contest(dtype: str, size: int) -> Contest:
    out = empty(dtype, size)
    draw = opskit.random.default_rng(0).standard_normal
    calls = {"opskit": partial(draw, dtype=dtype, out=out)}
    if cupy := peer("cupy"):
        calls["cupy"] = partial(cupy.random.default_rng(0).standard_normal, size, dtype, out)
    if _torch():
        calls["torch"] = _tensors(out)[0].normal_
    return Contest(calls, size * np.dtype(dtype).itemsize)


def random_contest(dtype: str, high: int, size: int) -> Contest:
    out = empty(dtype, size)
    calls = {"opskit": partial(opskit.random.default_rng(0).random_, out, high)}
    if cupy := peer("cupy"):
        calls["cupy"] = partial(cupy.random.randint, 0, high, size, dtype)
    if _torch():
        calls["torch"] = partial(_tensors(out)[0].random_, high)
    return Contest(calls, size * np.dtype(dtype).itemsize)


def rows(size: int) -> Iterator[Row]:
    for dtype in (*GOAL_DTYPES, "int64", "float16"):
        is_float = dtype.startswith("float")
        for name, tolerance in (dict.fromkeys(EVERY_DTYPE, 0) | FLOATS_ONLY).items():
            if name in EVERY_DTYPE or (is_float and dtype in GOAL_DTYPES):
                yield Row(f"{name} {dtype}", size, partial(ufunc_contest, name, dtype, tolerance))
        if is_float and dtype in GOAL_DTYPES:
            yield Row(f"fused formula in {dtype}", size, partial(fused_contest, dtype))
            for function in (standardised, stencil):
                contest = partial(program_contest, function, dtype)
                yield Row(f"fused {function.__name__} in {dtype}", size, contest)
            for name in STATISTICS:
                yield Row(f"{name} {dtype}", size, partial(statistic_contest, name, dtype))
            yield Row(f"random normal {dtype}", size, partial(normal_contest, dtype))
    for dtype, high in (("uint8", 100), ("int32", 10**6), ("int64", 10**12)):
        yield Row(f"random {dtype} below {high:,}", size, partial(random_contest, dtype, high))


def timed(call: Callable[[], Any]) -> tuple[float, float]:
    """The least seconds for a call on the device, and on the host until it returns."""
    stream, driver, times = cuda.stream(), cuda.driver, []
    with stream.device.current():
        call()
        start, end = driver.cuEventCreate(0), driver.cuEventCreate(0)
        for _ in range(ROUNDS):
            stream.synchronize()
            began = time.perf_counter()  # with a full queue, a call would wait for the device
            call()  # also keeps the device busy while the next call is on its way
            on_host = time.perf_counter() - began
            driver.cuEventRecord(start, stream.handle)
            for _ in range(CALLS):
                call()
            driver.cuEventRecord(end, stream.handle)
            stream.synchronize()
            times.append((driver.cuEventElapsedTime(start, end) / 1000 / CALLS, on_host))
        driver.cuEventDestroy(start)
        driver.cuEventDestroy(end)
    on_device, on_host = np.min(times, axis=0)
    return float(on_device), float(on_host)


def copy_bandwidth(size: int) -> float:
    """Bytes read and written in a second by the driver's copy of so many float32."""
    stream = cuda.stream()
    to, source = stream.allocate(4 * size), stream.allocate(4 * size)
    copy = cuda.driver.cuMemcpyDtoDAsync
    return 8 * size / timed(partial(copy, to.address, source.address, 4 * size, stream.handle))[0]


@dataclass
class DeviceResult:
    name: str
    size: int
    seconds: dict[str, float]  # "copy" is the time in which a copy would move as many bytes
    host_seconds: float
    bytes_moved: int

    def cells(self) -> list[str]:
        ours = self.seconds["opskit"]
        ratios = {name: seconds / ours for name, seconds in self.seconds.items()}
        goals = GOALS if self.name.endswith(GOAL_DTYPES) else {}
        missed = [f"{goal}x {name}" for name, goal in goals.items() if ratios.get(name, 1) < goal]
        missed += [f"{HOST_GOAL * 1e6:.0f} µs"] * (self.host_seconds > HOST_GOAL)
        return [
            self.name,
            f"2^{self.size.bit_length() - 1}",
            f"{ours * 1e6:.0f} µs",
            *(f"{ratios[x]:.2f}x" if x in ratios else "" for x in ("copy", "cupy", "torch")),
            f"{self.host_seconds * 1e6:.0f} µs",
            f"{self.bytes_moved / ours / 1e9:.0f}",
            ", ".join(missed),
        ]


def describe() -> str:
    peers = [module for module in (np, peer("cupy"), _torch()) if module]
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in peers)
    return f"{cuda.stream().device.name}, {versions}"


def run(only: str, check: bool) -> dict[str, Any]:
    """Prints the table; returns the setting and the rows."""
    print(machine := describe())
    bandwidth, results = copy_bandwidth(SIZE), []
    print(f"Bandwidth: copy {bandwidth / 1e9:.0f} GB/s\n")
    for row in rows(SIZE):
        if not re.search(only, row.name):
            continue
        with np.errstate(all="ignore"):  # or every call would wait to read its error flags
            contest = row.prepare(row.size)
            if check:
                contest.calls["opskit"]()
                print(f"{row.name} runs")
                continue
            times = {name: timed(call) for name, call in contest.calls.items()}
        seconds = {name: on_device for name, (on_device, _) in times.items()}
        seconds["copy"] = contest.bytes_moved / bandwidth
        result = DeviceResult(row.name, row.size, seconds, times["opskit"][1], contest.bytes_moved)
        results.append(result)
    if results:
        print_columns([dict(zip(HEADINGS, result.cells(), strict=True)) for result in results])
    found = list(map(vars, results))
    return {"machine": machine, "bandwidth": {"copy": bandwidth / 1e9}, "rows": found}
