"""Numba's, CuPy's and PyTorch's arrays and streams. The emulator imitates the last two."""

import doctest
import re
import sys
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import opskit
from opskit.backends.cuda.arrays import DeviceArray
from tests.frontend.test_layouts import filled
from tests.support.oracle import assert_same_bits, assert_same_outcome, outcome
from tests.support.processes import ROOT


class Library(NamedTuple):
    to_device: Callable
    to_host: Callable
    side_stream: Callable  # a context in which work does not wait for the default stream


@pytest.fixture
def cupy(gpu, monkeypatch):
    if gpu.emulator:
        from tests.emulator.libraries import imitate_cupy

        monkeypatch.setitem(sys.modules, "cupy", imitate_cupy(gpu.emulator))
    return sys.modules.get("cupy") or pytest.importorskip("cupy")


@pytest.fixture
def torch(gpu, monkeypatch):
    torch = pytest.importorskip("torch")
    if gpu.emulator:
        from tests.emulator.libraries import imitate_torch_cuda

        imitate_torch_cuda(torch, gpu.emulator, monkeypatch)
    elif not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return torch


def of_cupy(cupy):
    return Library(cupy.asarray, lambda x: x.get(), lambda: cupy.cuda.Stream(non_blocking=True))


def of_torch(torch):
    return Library(
        lambda a: torch.from_numpy(a).cuda(),
        lambda x: x.cpu().numpy(),
        lambda: torch.cuda.stream(torch.cuda.Stream()),
    )


@pytest.fixture(params=["cupy", "torch"])
def library(request, gpu):
    with opskit.options(engine="auto"):
        describe = {"cupy": of_cupy, "torch": of_torch}[request.param]
        yield describe(request.getfixturevalue(request.param))


def queue_long_work(x, gpu):
    """Adds to `x` for long enough that a kernel on the wrong stream would overtake it."""
    steps = 2 if gpu.emulator else 200
    for _ in range(steps):
        x += 1
    return steps


def test_the_manuals_session(cupy):
    (text,) = re.findall(r"```pycon\n(.*?)```", (ROOT / "docs/cuda.md").read_text(), re.DOTALL)
    session = doctest.DocTestParser().get_doctest(text, {}, "cuda.md", None, 0)
    assert doctest.DocTestRunner().run(session) == (0, text.count(">>>"))


@pytest.mark.parametrize("shape", [(30, 50), (0, 3), ()])
def test_the_result_is_the_same_kind_of_array(shape, library):
    a, b = (filled(shape, "d", seed).T.copy("F") for seed in range(2))
    x, y = map(library.to_device, (a, b))
    results = opskit.divmod(x, y)
    assert [type(result) for result in results] == [type(x)] * 2
    assert_same_bits(tuple(map(library.to_host, results)), tuple(map(np.asarray, np.divmod(a, b))))
    assert opskit.remainder(x, y, out=x) is x
    assert_same_bits(library.to_host(x), np.asarray(a % b))


def test_errors_are_reported(library):
    a, b = np.array([[5, -5, -(2**31)], [0, 2, -1]], "i4")
    x, y = map(library.to_device, (a, b))
    ours = outcome(lambda: library.to_host(opskit.floor_divide(x, y)))
    assert_same_outcome(ours, outcome(np.floor_divide, a, b))
    with opskit.options(zero_division="raise"), np.errstate(all="ignore"):  # noqa: SIM117
        with pytest.raises(ZeroDivisionError):
            opskit.floor_divide(x, y)


def test_work_is_ordered_on_the_current_stream(library, gpu):
    with library.side_stream(), np.errstate(all="ignore"):
        x = library.to_device(np.zeros(2**10 if gpu.emulator else 2**25))
        for _ in ("compiled", "quick"):
            before = library.to_host(x)
            steps = queue_long_work(x, gpu)
            y = opskit.add(x, x)
            queue_long_work(x, gpu)
            assert_same_bits(library.to_host(y), 2 * (before + steps))


def test_operands_on_two_streams_wait_for_each_other(cupy, torch, gpu):
    first, second = of_cupy(cupy), of_torch(torch)
    zeros = np.zeros(2**10 if gpu.emulator else 2**25)
    with second.side_stream(), np.errstate(all="ignore"):
        for _ in ("compiled", "quick"):
            x, y, out = first.to_device(zeros), second.to_device(zeros), second.to_device(zeros)
            steps = queue_long_work(x, gpu) + queue_long_work(y, gpu)
            opskit.add(x, y, out=out)
            assert_same_bits(second.to_host(out), zeros + steps)


def test_a_cupy_array_runs_on_its_own_device_and_its_stream_there(cupy, gpu):
    if not gpu.emulator and cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    here = cupy.asarray(np.zeros(1024))
    with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True):
        there = cupy.asarray(np.zeros(1024))
        steps = queue_long_work(there, gpu)
        with cupy.cuda.Device(0):
            result = opskit.add(there, there)
        assert result.device.id == 1
        assert_same_bits(result.get(), np.full(1024, 2.0 * steps))
    with pytest.raises(ValueError, match="GPUs 0 and 1: move them to one device"):
        opskit.add(here, there)


def test_a_call_lets_the_pool_have_its_dead_temporaries(library, gpu, monkeypatch):
    made, empty = [], DeviceArray.empty

    def noting(*args):
        made.append(weakref.ref((array := empty(*args)).original))
        return array

    a = filled((30, 50), "d", 0)
    x, centred = (
        library.to_device(a),
        opskit.fuse(lambda x: np.subtract(x, np.add.reduce(x, 0) * 1)),
    )
    with np.errstate(all="ignore"):
        centred(x)
        monkeypatch.setattr(DeviceArray, "empty", noting)
        result = centred(x)
    assert len(made) > 1
    assert [one() is result for one in made if one() is not None] == [True]
    np.testing.assert_allclose(library.to_host(result), a - a.sum(0))


def test_a_result_that_does_not_fit(library, gpu, monkeypatch):
    if gpu.emulator:
        monkeypatch.setattr(gpu.emulator, "capacity", 2**30)
    x, y = (library.to_device(np.ones(shape)) for shape in [(2**20, 1), 2**20])
    with pytest.raises(MemoryError, match=r"no room for 8,796,093,022,208 bytes.*in pieces"):
        opskit.add(x, y)


@pytest.mark.parametrize("has_stream", [False, True])
def test_numbas_own_transfers_are_ordered_with_a_call(has_stream, gpu):
    from numba import cuda

    a = np.arange(3000)
    opskit.add(a, a)  # opens the context, which an earlier test may have closed
    with cuda.gpus[0], opskit.options(engine="auto"):
        stream = cuda.stream() if has_stream else 0
        x = cuda.to_device(a, stream)
        total = opskit.add(opskit.multiply(x, x), x[:1])
        opskit.negative(x[::2], out=x[::2])
        found = total.copy_to_host(), x.copy_to_host()
        if stream:
            stream.synchronize()
        assert_same_bits(found, (a * a, np.where(a % 2, a, -a)))
        del stream, x, total
        cuda.synchronize()


def test_tensors_that_would_give_wrong_answers_are_refused(torch):
    with pytest.raises(TypeError, match=r"requires gradients.*detach"):
        opskit.add(torch.ones(3).cuda().requires_grad_(), 1)
    with pytest.raises(TypeError, match="resolve_conj"):
        opskit.add(torch.ones(3, dtype=torch.complex64).cuda().conj(), 1)
    for dtype in (torch.bfloat16, torch.float8_e5m2):
        with pytest.raises(TypeError, match="cast the tensor"):
            opskit.add(torch.ones(3).to(dtype).cuda(), 1)


def test_autograd_notices_a_tensor_that_was_overwritten(torch):
    weight, x = torch.ones(3).double().cuda().requires_grad_(), torch.ones(3).double().cuda()
    loss = (weight * x).sum()
    opskit.add(x, x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
