"""What others do to the context that opskit shares: capture a graph in it, or destroy it."""

import gc

import numpy as np
import pytest

import opskit
from tests.backends.cuda.test_interchange import CALLS, INTEGERS, on_host
from tests.backends.cuda.test_runtime import X, described
from tests.support.oracle import assert_same_bits

PATHS = CALLS | {
    "in place": lambda x: opskit.add(x, x, out=x),
    "exponent": lambda x: opskit.power(x, first(x), dtype=float),
    "fill": lambda x: opskit.random.default_rng(0).random_(x, INTEGERS + 1),
}


def first(x):
    return x[0] if isinstance(x, np.ndarray) else described(x, shape=(), strides=None)


@pytest.fixture
def close(emulated):
    from numba import cuda

    return cuda.close


@pytest.mark.parametrize("call", PATHS.values(), ids=PATHS)
@pytest.mark.parametrize("where", ["on its stream", "on the default stream", "on the host"])
def test_a_call_in_a_capture_is_refused_before_it_does_anything(call, where, emulated, close):
    close()  # so that the call has everything to load and allocate
    x, emulator = emulated.to_device(INTEGERS), emulated.emulator
    operand = {"on its stream": described(x, stream=66), "on the host": INTEGERS.copy()}
    emulator.counts.clear()
    with (
        emulator.capturing(66, blocking=where != "on its stream"),
        pytest.raises(RuntimeError, match="cannot be captured"),
    ):
        call(operand.get(where, x))
    assert not emulator.counts
    assert_same_bits(emulated.to_host(x), INTEGERS)


def test_a_capture_on_the_second_operands_stream(emulated):
    x, emulator = emulated.to_device(INTEGERS), emulated.emulator
    emulator.counts.clear()
    with emulator.capturing(66), pytest.raises(RuntimeError, match="cannot be captured"):
        opskit.add(x, described(x, stream=66))
    assert not emulator.counts


def test_a_capture_on_an_unrelated_stream_survives(emulated, close):
    close()
    x = emulated.to_device(INTEGERS)
    with emulated.emulator.capturing(66):
        staged, result = opskit.remainder(X, 0.3), opskit.add(opskit.add(x, x), x)
        del x
        gc.collect()
    assert_same_bits(staged, X % 0.3)
    assert_same_bits(emulated.to_host(result), 3 * INTEGERS)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_remembered_calls_work_after_numba_closes_the_context(call, emulated, close):
    for _ in range(3):
        assert_same_bits(np.asarray(call(INTEGERS)), on_host(call))
        assert_same_bits(emulated.to_host(call(emulated.to_device(INTEGERS))), on_host(call))
        call(emulated.to_device(INTEGERS))  # still queued
        close()


def test_a_context_that_another_library_has_reopened_is_a_new_one(emulated, close):
    opskit.remainder(X, 0.3)
    close()
    pytest.importorskip("cuda.bindings.driver").cuDevicePrimaryCtxRetain(0)
    assert_same_bits(opskit.remainder(X, 0.3), X % 0.3)


def test_memory_of_a_closed_context_is_not_freed_in_the_next(emulated, close, monkeypatch):
    old, freed = emulated.to_device(X), []
    address = old.__cuda_array_interface__["data"][0]
    close()
    opskit.remainder(X, 0.3)
    monkeypatch.setattr(emulated.emulator, "cuMemFree", freed.append)
    del old
    assert address not in freed
