"""NumPy's calling convention on the GPU, for device arrays and for host arrays."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opskit
from opskit.backends.cuda import codegen as grid
from opskit.backends.cuda import elementwise
from tests.frontend.test_keywords import CALLS
from tests.frontend.test_layouts import OVERLAPS, filled, shapes
from tests.support.oracle import Outcome, assert_same_bits, assert_same_outcome, outcome
from tests.support.values import LAYOUTS

WITHOUT_KERNEL = {"object", "long double"}
METHODS = {"reduce", "accumulate", "reduceat", "outer"}
device_layouts = st.sampled_from([LAYOUTS[x] for x in LAYOUTS if x not in ("swapped", "unaligned")])


class OnDevice:
    """opskit's operators, with every array moved to the device and the results moved back."""

    def __init__(self, gpu):
        self.gpu = gpu

    def moved(self, x):
        if isinstance(x, tuple):
            return tuple(map(self.moved, x))
        return self.gpu.to_device(x) if isinstance(x, np.ndarray) else x

    def __getattr__(self, name):
        def call(*args, **keywords):
            keywords = {key: self.moved(x) for key, x in keywords.items()}
            with opskit.options(engine="auto"):
                return self.gpu.to_host(getattr(opskit, name)(*self.moved(args), **keywords))

        return call


@pytest.mark.parametrize("name", sorted(CALLS.keys() - WITHOUT_KERNEL - METHODS))
def test_call_on_host_arrays(name, gpu):
    for _ in ("planned", "remembered"):
        assert_same_outcome(outcome(CALLS[name], opskit), outcome(CALLS[name], np))


ONLY_ON_HOST = {"lists", "python scalars", "ellipsis", "where list", "matrix", "read-only out"}


@pytest.mark.parametrize("name", sorted(CALLS.keys() - WITHOUT_KERNEL - METHODS - ONLY_ON_HOST))
def test_call_on_device_arrays(name, gpu):
    result, *rest = outcome(CALLS[name], np)
    as_arrays = tuple(map(np.asarray, result)) if type(result) is tuple else np.asarray(result)
    for _ in ("planned", "remembered"):
        assert_same_outcome(outcome(CALLS[name], OnDevice(gpu)), Outcome(as_arrays, *rest))


@pytest.mark.parametrize(("name", "code"), [("fmod", "b"), ("divide", "e"), ("divide", "D")])
@settings(max_examples=40)
@given(shapes, device_layouts, device_layouts, device_layouts, st.sampled_from("KCFA"))
def test_any_layout_on_the_device(name, code, gpu, shapes, first, second, third, order):
    x, y = (filled(shape, code, seed) for seed, shape in enumerate(shapes.input_shapes[:2]))
    ours, theirs = (getattr(module, name) for module in (OnDevice(gpu), np))
    assert_same_outcome(*(outcome(f, first(x), second(y), order=order) for f in (ours, theirs)))
    out = third(np.zeros(shapes.result_shape, code))
    with np.errstate(over="ignore"):
        assert_same_bits(ours(first(x), second(y), out=out), theirs(x, y, out=out.copy()))


@settings(max_examples=40)
@given(shapes, *[st.sampled_from(list(LAYOUTS.values()))] * 3)
def test_any_layout_on_the_host_in_pieces(gpu, monkeypatch, shapes, first, second, third):
    monkeypatch.setattr(elementwise, "LARGEST_PIECE", 1000)
    x, y, mask = map(filled, shapes.input_shapes, "ddb", range(3))
    ours, theirs = (third(np.full(shapes.result_shape, 5.0)) for _ in range(2))
    for module, out in ((opskit, ours), (np, theirs)):
        module.remainder(first(x)[None], second(y)[None], out=out[None], where=first(mask > 0))
    assert_same_bits(ours, theirs)


def test_unaligned_device_arrays(gpu):
    x, y, out = (LAYOUTS["unaligned"](filled(300, "d", seed)) for seed in range(3))
    assert_same_bits(OnDevice(gpu).divide(x, y, out=out), x / y)


def view_on_device(whole, on_device, view):
    """The device's counterpart of a view of `whole`."""
    interface = dict(view.__array_interface__)
    address = on_device.__cuda_array_interface__["data"][0] + view.ctypes.data - whole.ctypes.data
    return type("View", (), {"__cuda_array_interface__": {**interface, "data": (address, False)}})()


@pytest.mark.parametrize("name", sorted(OVERLAPS.keys() - {"other byte order", "repeated output"}))
def test_overlap_on_the_device(name, gpu):
    a = filled((150, 150), "d", 0)
    ours = gpu.to_device(a)
    views = OVERLAPS[name](a)
    opskit.remainder(
        *(view_on_device(a, ours, x) if np.shares_memory(x, a) else gpu.to_device(x) for x in views)
    )
    np.remainder(*views)
    assert gpu.to_host(ours).tobytes() == a.tobytes()


@pytest.mark.parametrize("views", OVERLAPS.values(), ids=OVERLAPS)
def test_overlap_on_the_host_in_pieces(views, gpu, monkeypatch):
    monkeypatch.setattr(elementwise, "LARGEST_PIECE", 1000)
    ours, theirs = (filled((150, 150), "d", 0) for _ in range(2))
    for module, a in ((opskit, ours), (np, theirs)):
        module.remainder(*views(a))
    assert ours.tobytes() == theirs.tobytes()


def test_two_outputs_in_place(gpu):
    x, y = filled(9000, "d", 0), filled(9000, "d", 1)
    dx, dy = gpu.to_device(x), gpu.to_device(y)
    first, second = opskit.divmod(dx, dy, out=(dy, dx))
    assert first is dy
    assert second is dx
    assert_same_bits(gpu.to_host((dy, dx)), np.divmod(x, y))


@pytest.mark.parametrize("size", [1, 1023, 1024, 3072, 4096, 6144, 7168, 7169, 12288])
def test_threads_that_take_several_turns(size, gpu, monkeypatch):
    monkeypatch.setattr(grid, "MAX_BLOCKS", 3)
    x, y = filled(size, "i", 0), filled(size, "i", 1)
    assert_same_bits(OnDevice(gpu).fmod(x, y), np.fmod(x, y))


def test_in_place_true_division_of_integers_is_refused(gpu):
    a = gpu.to_device(np.arange(100))
    with pytest.raises(TypeError, match="Cannot cast ufunc 'divide' output"):
        opskit.div(a, 2, out=a)
    assert np.array_equal(gpu.to_host(a), np.arange(100))


FUNCTIONS = {
    "where": lambda m, a: m.where(a > 0, a, 0.5),
    "clip": lambda m, a: m.clip(a, -1, 2),
    "round": lambda m, a: m.round(a.T, 1),
    "round into": lambda m, a: m.round(a, 1, np.zeros_like(a)),
    "astype": lambda m, a: m.astype(a, "e"),
    "astype, unchanged": lambda m, a: m.astype(a, "f", copy=False),
    "power by a 0-d array": lambda m, a: m.power(-np.inf * a * a, np.array(0.5, "f")),
}


@pytest.mark.parametrize("call", FUNCTIONS.values(), ids=FUNCTIONS)
def test_functions(call, gpu):
    a = filled((5, 7), "f", 0)
    for module in (opskit, OnDevice(gpu)):
        assert_same_outcome(outcome(call, module, a), outcome(call, np, a))
