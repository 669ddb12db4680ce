"""What a call on the GPU copies, waits for, compiles and refuses."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from traceback import TracebackException
from types import SimpleNamespace

import numpy as np
import pytest

import opskit
from opskit.backends.cuda import elementwise
from opskit.backends.cuda.arrays import as_operand
from opskit.backends.planning import plan_for
from opskit.ir.builder import Builder
from opskit.runtime.options import current
from tests.frontend.test_layouts import filled
from tests.support.oracle import assert_same_bits

X, Y = filled(3000, "d", 0), filled(3000, "d", 1)


def described(array, **changes):
    """An array of some other library's."""
    interface = {**array.__cuda_array_interface__, **changes}
    return SimpleNamespace(__cuda_array_interface__=interface, owner=array)


def test_device_arrays_are_not_copied(emulated):
    x, y = emulated.to_device(X), emulated.to_device(Y)
    opskit.remainder(x, y)
    emulated.emulator.counts.clear()
    result = opskit.remainder(x, y)
    assert emulated.emulator.counts["uploaded"] < X.nbytes / 100
    assert emulated.emulator.counts["downloaded"] < 1000
    assert type(result) is type(x)


def test_a_call_waits_only_if_an_error_could_warn_or_raise(emulated):
    x, i = emulated.to_device(X), emulated.to_device(np.arange(1, 4))

    def waits(function, *operands):
        function(*operands)
        emulated.emulator.counts.clear()
        function(*operands)
        return emulated.emulator.counts["waits"] > 0

    assert waits(opskit.remainder, x, x)
    assert not waits(opskit.add, i, i)
    with np.errstate(all="ignore"):
        assert not waits(opskit.remainder, x, x)
        assert not waits(opskit.remainder, i, i)
        assert waits(opskit.power, i, i)
        with opskit.options(zero_division="raise"):
            assert waits(opskit.remainder, i, i)
            assert not waits(opskit.remainder, x, x)


@opskit.fuse
def normalised(x):
    y = np.log(x)
    return y / y.sum(axis=0) - y.max()


@pytest.mark.parametrize("call", [opskit.sum, opskit.std, opskit.special.softmax, normalised])
def test_a_call_of_many_kernels_waits_once(call, emulated):
    x, emulator = emulated.to_device(np.linspace(1, 2, 6000).reshape(3, -1)), emulated.emulator
    call(x)
    emulator.counts.clear(), emulator.launches.clear()
    call(x)
    assert len(emulator.launches) > 1
    assert (emulator.counts["waits"], emulator.counts["staged"]) == (1, 0)


def test_an_alarm_and_the_error_flags_share_a_wait(gpu):
    x = gpu.to_device(np.array([[1e308, 1e308], [np.nan, np.nan]]))
    for _ in range(2):
        counts = gpu.emulator.counts if gpu.emulator else {}
        counts.clear()
        with pytest.warns(RuntimeWarning) as caught:
            opskit.nanmean(x, axis=1)
    assert [str(x.message) for x in caught] == [
        "overflow encountered in reduce",
        "Mean of empty slice",
    ]
    assert not gpu.emulator or counts["waits"] == 1


def test_a_mask_may_select_nothing(gpu):
    x, mask = gpu.to_device(np.ones((3, 2))), gpu.to_device(np.zeros(3, bool))
    assert opskit.fuse(lambda x, mask: x[mask] * 2)(x, mask).shape == (0, 2)


@pytest.mark.parametrize("page", [256, 2**16])
def test_the_first_kernels_error_is_reported_after_the_last(page, gpu, monkeypatch):
    from opskit.backends.cuda import driver as cuda

    monkeypatch.setattr(cuda, "PAGE_BYTES", page)
    monkeypatch.setattr(cuda.stream(), "_page", None)
    x = gpu.to_device(np.linspace(0, 2, 6000).reshape(3, -1))
    with np.errstate(invalid="ignore"), pytest.warns(RuntimeWarning, match="by zero .* in log"):
        normalised(x)


def test_a_descriptor_outlives_its_copy(gpu, monkeypatch):
    """The emulator reads pinned memory as late as it may."""
    from opskit.backends.cuda import driver as cuda

    monkeypatch.setattr(cuda, "PAGE_BYTES", 1024)
    monkeypatch.setattr(cuda.stream(), "_page", None)
    total = opskit.add(gpu.to_device(np.zeros(3, int)), 0)
    for k in range(200):
        opskit.add(total, k * k, out=total)
    assert gpu.to_host(total).tolist() == [sum(k * k for k in range(200))] * 3


def test_an_error_flag_is_not_carried_into_the_next_call(gpu):
    ones, zeros = gpu.to_device(np.ones(3)), gpu.to_device(np.zeros(3))
    with np.errstate(all="ignore"):
        opskit.remainder(ones, zeros)
    with np.errstate(all="raise", under="ignore"):
        opskit.remainder(ones, ones)
        with pytest.raises(FloatingPointError, match="invalid value encountered in remainder"):
            opskit.remainder(ones, zeros)


def test_each_step_has_its_own_error_flags(gpu):
    builder, double = Builder(), np.dtype("d")
    x, y = builder.load(0, double), builder.load(1, double)
    for slot, (builder.step, name) in enumerate([(0, "add"), (2, "multiply"), (5, "divide")], 2):
        builder.store(slot, builder.call(name, double, x, y))
    a, b = np.ones((2, 5000))
    a[[7, 4000, 4999]], b[[7, 4000, 4999]] = (np.inf, 1e200, 1), (-np.inf, 1e200, 0)
    for move in (np.asarray, lambda x: as_operand(gpu.to_device(x))):
        operands = [move(a), move(b), None, None, None]
        errors = plan_for(builder.finish(), operands, current.get(), 1).run(operands)
        assert list(errors) == [8, 0, 2, 0, 0, 8 | 1]


def test_the_index_runs_on_from_piece_to_piece(gpu, monkeypatch):
    monkeypatch.setattr(elementwise, "LARGEST_PIECE", 1000)
    builder, out = Builder(), np.zeros((70, 90), ">i8", "F")[::-1]
    builder.store(0, builder.index())
    plan_for(builder.finish(), [out], current.get(), 1, "C").run([out])
    assert np.array_equal(out, np.arange(out.size).reshape(out.shape))


def test_host_arrays_larger_than_the_device_go_in_pieces(emulated, monkeypatch):
    emulator, x, y = emulated.emulator, np.tile(X, 10), np.tile(Y, 10)
    opskit.remainder(X, Y)
    gc.collect()
    y[-1], used = 0, emulator.used
    monkeypatch.setattr(emulator, "capacity", used + x.nbytes)
    emulator.launches.clear()
    with pytest.warns(RuntimeWarning, match="invalid value"):
        assert_same_bits(opskit.remainder(x, y), np.append(x[:-1] % y[:-1], np.nan))
    assert len(emulator.launches) > 3
    assert emulator.used == used
    monkeypatch.setattr(emulator, "capacity", used + 100)
    with pytest.raises(MemoryError, match=r"GPU 0 has no room.*free device memory"):
        opskit.remainder(x, y)


def test_a_new_size_or_scalar_compiles_nothing_beyond_two_forms(emulated):
    for size in (1024, 1, 77, 1025, 4096, 5000, 2**15):
        x = filled(size, "f", 0)
        assert_same_bits(
            emulated.to_host(opskit.fmod(emulated.to_device(x), size)), np.fmod(x, size)
        )
    assert len({ptx for *_, ptx in emulated.emulator.launches}) == 2


def test_an_even_extent_has_no_mask():
    with opskit.options(engine="cuda"):
        even, odd = (opskit.explain(opskit.add, np.ones(n), np.ones(n)) for n in (2**16, 2**16 + 1))
    assert even.engine == odd.engine == "cuda"
    assert "size" not in even.nest
    assert "< size" not in even.source
    assert "if index < size" in odd.nest
    assert "if index < size" in odd.source


def test_a_plan_describes_itself(gpu):
    builder, double = Builder(), np.dtype("d")
    builder.store(1, builder.call("negative", double, builder.load(0, double)))
    graph, options = builder.finish(), current.get()
    for x, where in ((X, "copied to and from"), (as_operand(gpu.to_device(X)), "that lie on")):
        engine, reason, nest, source = plan_for(graph, [x, None], options, 1).describe()
        assert (engine, reason) == ("cuda", f"3000 elements {where} the GPU, 768 threads")
        assert "if index < size" in nest
        assert "negative(" in source
    for x in (X, gpu.to_device(X)):
        said = opskit.explain(opskit.add.reduce, x)
        assert said.engine == "cuda"
        assert re.fullmatch(r"3000 elements in \d passes on the GPU", said.reason)
        assert "for leaf in" in said.nest
        assert "def merge(" in said.source


def test_more_elements_than_int32_counts(gpu, monkeypatch, request):
    from opskit.backends.cuda import driver as cuda

    size, length = 2**32 + 1000, 1000
    if gpu.emulator:  # Only the first block runs, and so only the pages that it writes are used.
        launch, memory = gpu.emulator.cuLaunchKernel, np.zeros(size, "b")
        monkeypatch.setattr(gpu.emulator, "cuLaunchKernel", lambda f, _, *rest: launch(f, 1, *rest))
        address = gpu.emulator.adopt(memory)
        request.addfinalizer(lambda: gpu.emulator.disown(address))
    else:
        memory = cuda.stream().allocate(size)
        address = memory.address
    x = described(gpu.to_device(np.zeros(1, "b")), shape=(size,), data=(address, False))
    starts = [0, size - length]
    if gpu.emulator:
        blocks = int(opskit.explain(opskit.fmod, x, 7, out=x).reason.split()[-2]) // 256
        starts[-1] = (size - length) // (2048 * blocks) * (2048 * blocks)
    assert starts[-1] > 2**31
    values, found = filled(length, "b", 0), np.empty(length, "b")
    for start in starts:
        cuda.stream().upload(address + start, values)
    opskit.fmod(x, 7, out=x)
    for start in starts:
        cuda.stream().download(found, address + start)
        assert_same_bits(found, np.fmod(values, 7))


def test_threads_share_a_device(gpu):
    def work(seed):
        a = filled(3000, "d", seed)
        x, y = gpu.to_device(a), gpu.to_device(Y)
        for _ in range(10):
            assert_same_bits(gpu.to_host(opskit.remainder(x, y)), a % Y)

    work(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_an_unknown_library_gets_a_numba_array_on_its_stream(emulated):
    x = emulated.to_device(X)
    result = opskit.remainder(described(x, stream=55), described(x, stream=55))
    assert type(result) is type(x)
    assert result.__cuda_array_interface__["stream"] == emulated.emulator.launches[-1][0] == 55


@pytest.mark.parametrize("devices", [1, 2])
def test_an_empty_array_may_have_no_address(devices, emulated, monkeypatch):
    from opskit.backends.cuda import driver as cuda

    monkeypatch.setattr(cuda, "device_count", lambda: devices)
    x = described(emulated.to_device(X), shape=(0, devices), data=(0, False))
    assert opskit.add(x, x).shape == (0, devices)


def test_the_only_gpu_is_not_asked_again_where_an_array_lies(emulated, monkeypatch):
    from opskit.backends.cuda import arrays
    from opskit.backends.cuda import driver as cuda

    monkeypatch.setattr(cuda, "device_count", lambda: 1)
    monkeypatch.setattr(arrays, "_attributes_of", cache(arrays._attributes_of.__wrapped__))
    x, out = emulated.to_device(X), emulated.to_device(Y)
    opskit.add(x, x, out=out)
    monkeypatch.setattr(cuda, "device_holding", None)
    assert_same_bits(emulated.to_host(opskit.multiply(x, out, out=out)), X * (X + X))


def test_a_broadcast_numba_array(gpu):
    rows = np.broadcast_to(X[:50], (4, 50))
    assert_same_bits(gpu.to_host(opskit.remainder(gpu.to_device(rows), 0.3)), rows % 0.3)


REFUSED = {
    "mixed": lambda x: opskit.add(x, X),
    "mixed.*all to the device": lambda x: opskit.add(X, X, out=x),
    "mixed.*all to the host": lambda x: opskit.add(x, x, out=np.empty(3000)),
    "host and device": lambda x: opskit.add(x, x, out=x, where=X > 0),
    "device arrays are mixed": lambda x: opskit.where(X > 0, x, x),
    "no kernel for dtype object: convert": lambda x: opskit.add(X.astype(object), 1),
    r"no kernel for dtype \|S8": lambda x: opskit.equal(*[described(x, typestr="|S8")] * 2),
    "no kernel for sin on D->D": lambda x: opskit.sin(x, dtype=complex),
    "no GPU kernel for dtype >f8: swap": lambda x: opskit.add(described(x, typestr=">f8"), 1),
    "no kernel for dtype <U": lambda x: opskit.astype(x, "U9"),
    "not elementwise": lambda x: opskit.where(x),
    "with a mask": lambda x: opskit.add(described(x, mask=x), 1),
    "share memory": lambda x: opskit.add(x, x, out=described(x, strides=(0,))),
    "reduceat has no GPU kernel: copy": lambda x: opskit.add.reduceat(x, [0]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_run_on_the_gpu_is_refused(message, gpu):
    x = gpu.to_device(X)
    with pytest.raises(TypeError, match=message):
        REFUSED[message](x)
    assert_same_bits(gpu.to_host(x), X)


def test_a_read_only_device_array_is_not_written(gpu):
    x = gpu.to_device(X)
    frozen = described(x, data=(x.__cuda_array_interface__["data"][0], True))
    opskit.remainder(x, x, out=described(gpu.to_device(X)))
    with pytest.raises(ValueError, match="output array is read-only"):
        opskit.remainder(x, x, out=frozen)
    assert_same_bits(gpu.to_host(x), X)


def failing(status):
    from tests.emulator.driver import DriverError

    def call(*_):
        raise DriverError(status)

    return call


def test_a_driver_that_is_too_old(emulated, monkeypatch):
    monkeypatch.setattr(emulated.emulator, "version", 11080)
    with pytest.raises(RuntimeError, match="too old: install release 580"):
        opskit.add(X, Y)


def test_a_gpu_that_is_too_old(emulated, monkeypatch):
    from opskit.backends.cuda import driver as cuda

    monkeypatch.setattr(emulated.emulator, "capability", (7, 0))
    with pytest.raises(RuntimeError, match=r"compute capability \(7, 0\).*use a newer GPU"):
        cuda.Device(0)


def test_two_threads_that_open_a_device_at_once_have_the_same_one(emulated, monkeypatch):
    from opskit.backends.cuda import driver as cuda

    x = emulated.to_device(X)
    monkeypatch.setattr(cuda, "device", cuda.Device)  # a cache does not hold the second one back
    assert_same_bits(emulated.to_host(opskit.remainder(x, described(x, stream=56))), X % X)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: opskit.remainder(x, x),
        lambda x: opskit.add.reduce(x),
        lambda x: opskit.add.reduce(x, out=x),
        lambda x: opskit.remainder(x, x, out=described(x, strides=(0,))),
    ],
)
def test_a_traceback_can_print_its_variables(call, emulated, monkeypatch):
    from opskit.backends.cuda.internals import CudaAPIError

    x = emulated.to_device(X)
    monkeypatch.setattr(emulated.emulator, "cuLaunchKernel", failing("LAUNCH_FAILED"))
    with pytest.raises((TypeError, ValueError, CudaAPIError)) as caught:
        call(x)
    printed = TracebackException.from_exception(caught.value, capture_locals=True).format()
    assert "DeviceNDArray" in "".join(printed)


def test_the_benchmark_runs(emulated, monkeypatch, capsys):
    from bench import device

    device.operand.cache_clear()  # another test may have closed their context
    monkeypatch.setattr(device, "SIZE", 2**12)
    monkeypatch.setattr(device, "PERIOD", 2**10)
    monkeypatch.setattr(device, "peer", lambda name: None)
    (row,) = device.run("remainder float64", check=False)["rows"]
    assert row["bytes_moved"] == 3 * 8 * 2**12
    assert row["seconds"].keys() == {"opskit", "copy"}
    assert "remainder float64" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_every_row_of_the_benchmark_is_right(emulated, monkeypatch, capsys):
    from bench import device

    device.operand.cache_clear()  # another test may have closed their context
    monkeypatch.setattr(device, "SIZE", 2**12)
    monkeypatch.setattr(device, "peer", lambda name: None)
    device.run("", check=True)
    assert capsys.readouterr().out.count(" runs") == len(list(device.rows(1)))
