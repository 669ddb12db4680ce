"""Arrays of other libraries: where they lie, when they are ready and how long they must live."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import opskit
from tests.backends.cuda.test_runtime import X, Y, described
from tests.support.oracle import assert_same_bits

INTEGERS = np.arange(3000)
CALLS = {  # none has an error to wait for, on INTEGERS
    "operator": lambda x: opskit.add(x, x),
    "function": lambda x: opskit.astype(x, "i4"),
    "reduce": lambda x: opskit.add.reduce(x),
    "outer": lambda x: opskit.add.outer(x, 1),
    "fused": opskit.fuse(lambda x: np.add(x, x) - x * 3),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def on_host(call):
    with opskit.options(engine="auto"):
        return np.asarray(call(INTEGERS))


def waits(call, emulator):
    """Whether `call` waits for the device, once nothing is left to set up."""
    call()
    emulator.finish()
    emulator.counts.clear()
    call()
    return emulator.counts["waits"] > 0


@every_call
def test_a_numba_result_names_the_default_stream(call, gpu):
    result = call(gpu.to_device(INTEGERS))
    assert result.__cuda_array_interface__["stream"] == 1
    assert not result.stream  # or Numba's `copy_to_host` and item access would not wait


def test_an_output_that_names_no_stream_is_complete_on_return(emulated):
    x, emulator = emulated.to_device(INTEGERS), emulated.emulator
    silent, named = emulated.to_device(INTEGERS), opskit.add(x, x)
    assert silent.__cuda_array_interface__["stream"] is None
    assert waits(lambda: opskit.add(x, x, out=silent), emulator)
    assert waits(lambda: opskit.random.default_rng(0).random_(silent, 9), emulator)
    assert not waits(lambda: opskit.add(x, silent, out=named), emulator)


def version_2(array):
    x = described(array, version=2)
    del x.__cuda_array_interface__["stream"]
    return x


def filling(array, values):
    """Work that writes `values` into a device array."""
    from tests.emulator.driver import DEVICE

    address = array.__cuda_array_interface__["data"][0] - DEVICE
    memory = SimpleNamespace(
        __array_interface__=values.__array_interface__ | {"data": (address, False)}
    )
    return lambda: np.copyto(np.asarray(memory), values)


@every_call
def test_a_producer_that_names_no_stream_is_waited_for_and_not_raced(call, emulated):
    array, emulator = emulated.to_device(0 * INTEGERS), emulated.emulator
    call(array)
    emulator.queue(88, filling(array, INTEGERS))
    result = call(version_2(array))
    emulator.queue(88, filling(array, -INTEGERS))
    emulator.finish(88)
    assert_same_bits(emulated.to_host(result), on_host(call))


def test_an_exponent_that_names_no_stream_is_waited_for(emulated):
    x, exponent = emulated.to_device(np.arange(4.0)), emulated.to_device(np.array(2.0))
    emulated.emulator.queue(88, filling(exponent, np.array(3.0)))
    assert emulated.to_host(opskit.power(x, version_2(exponent))).tolist() == [0, 1, 8, 27]


class Array:
    """Like JAX's, whose work may not even have been queued when its address is known."""

    __module__ = "jax"

    def __init__(self, platform, interface=None, work=None):
        self.platform, self.interface, self.block_until_ready = platform, interface, work

    def __array__(self, dtype=None, copy=None):
        return X

    def devices(self):
        return [self] * (1 if self.interface else 2)

    def __dlpack_device__(self):
        raise BufferError("the array is sharded")

    @property
    def __cuda_array_interface__(self):
        if not self.interface:
            raise AttributeError("the array is sharded")
        return self.interface


def test_jax_is_asked_to_finish_an_array(emulated):
    array = emulated.to_device(0 * INTEGERS)
    x = Array("gpu", version_2(array).__cuda_array_interface__, filling(array, INTEGERS))
    assert_same_bits(emulated.to_host(opskit.add(x, x)), 2 * INTEGERS)


class Pooled:
    """An array whose pool hands its memory to another stream as soon as it is dropped."""

    def __init__(self, array):
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": 55}
        reuse = filling(array, -INTEGERS)
        weakref.finalize(self, lambda keep: reuse(), array)


@every_call
def test_an_operand_lives_until_its_kernel_is_done(call, emulated):
    array = emulated.to_device(INTEGERS)
    call(described(array, stream=55))  # a compilation leaves cycles that hold the operands
    x = Pooled(array)
    result, alive = call(x), weakref.ref(x)
    del x
    assert alive()
    assert_same_bits(emulated.to_host(result), on_host(call))
    assert not alive()


def held_after(count, emulated):
    """How many of so many calls' results are kept alive by a device that is far behind."""
    x = emulated.to_device(INTEGERS)
    results = [weakref.ref(opskit.add(x, x)) for _ in range(count + 1)][1:]
    return sum(result() is not None for result in results)


def test_few_calls_are_held(emulated, monkeypatch):
    from opskit.backends.cuda import driver as cuda

    assert held_after(3 * cuda.MAX_HELD_CALLS, emulated) == cuda.MAX_HELD_CALLS
    monkeypatch.setattr(cuda, "MAX_HELD_BYTES", 5 * 2 * INTEGERS.nbytes)
    assert held_after(20, emulated) == 5
    monkeypatch.setattr(cuda, "MAX_HELD_BYTES", 0)
    assert held_after(20, emulated) == 2


def test_the_next_call_lets_go_of_what_is_done(emulated):
    x = emulated.to_device(INTEGERS)
    opskit.add(x, x)
    result = weakref.ref(opskit.add(x, x))
    emulated.emulator.finish()
    assert result()
    opskit.add(x, x)
    assert not result()


def test_held_arrays_make_room_for_a_result(emulated, monkeypatch):
    x, emulator = emulated.to_device(INTEGERS), emulated.emulator
    emulated.to_host(opskit.add(x, x))
    monkeypatch.setattr(emulator, "capacity", emulator.used + 2 * INTEGERS.nbytes)
    total = x
    for _ in range(10):
        total = opskit.add(total, x)
    assert_same_bits(emulated.to_host(total), 11 * INTEGERS)


def foreign(device=None, interface=None):
    """An array that NumPy would copy to the host. Either protocol may be an error to raise."""

    def answer(value):
        def method(self):
            if isinstance(value, Exception):
                raise value
            return value

        return method

    members = {"__array__": lambda self, dtype=None, copy=None: X}
    if device:
        members["__dlpack_device__"] = answer(device)
    if interface:
        members["__cuda_array_interface__"] = property(answer(interface))
    return type("Foreign", (), members)()


ON_A_DEVICE = {
    "only DLPack": foreign((2, 0)),
    "managed memory": foreign((13, 0)),
    "another make of GPU": foreign((10, 0)),
    "a layout that the interface lacks": foreign((2, 0), AttributeError("not in row-major order")),
    "neither protocol answers": foreign(BufferError("sharded"), AttributeError("sharded")),
    "a broken interface": foreign(None, RuntimeError("no such dtype")),
    "JAX's, sharded": Array("gpu"),
}
ON_THE_HOST = {
    "only DLPack": foreign((1, 0)),
    "pinned memory": foreign((3, 0)),
    "one class for every device": foreign(None, AttributeError("on the host")),
    "an interface that fails on the host": foreign((1, 0), RuntimeError("on the host")),
    "a dtype that DLPack lacks": foreign(TypeError("has nulls")),
    "JAX's, sharded": Array("cpu"),
}


@pytest.mark.parametrize("x", ON_A_DEVICE.values(), ids=ON_A_DEVICE)
def test_a_device_array_without_the_interface_is_refused_by_name(x):
    calls = [*CALLS.values(), lambda x: opskit.where(True, x, 0), lambda x: opskit.add(X, X, out=x)]
    for call in calls:
        with pytest.raises(TypeError, match=rf"{type(x).__name__} .*from_dlpack"):
            call(x)
    with pytest.raises(TypeError, match="no GPU kernel"):
        opskit.add.reduceat(x, [0])


@pytest.mark.parametrize("x", ON_THE_HOST.values(), ids=ON_THE_HOST)
def test_a_host_array_stays_on_the_host(x):
    assert_same_bits(opskit.remainder(x, Y), X % Y)


@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_a_tensor_on_the_host_stays_there():
    torch = pytest.importorskip("torch")
    assert_same_bits(np.asarray(opskit.remainder(torch.from_numpy(X), Y)), X % Y)
