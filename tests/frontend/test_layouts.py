"""Arrays as users hold them: any strides, byte order, broadcast and overlap."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from numpy.lib.stride_tricks import as_strided

import opskit
from opskit.backends.cpu import elementwise as cpu
from opskit.backends.cpu import stage_loops
from opskit.runtime.plan_cache import plans
from tests.support.oracle import assert_matches_numpy, assert_same_bits
from tests.support.values import LAYOUTS, ordinary

layouts = st.sampled_from(list(LAYOUTS.values()))
shapes = st.one_of(
    mutually_broadcastable_shapes(num_shapes=3, min_dims=1, max_dims=4, min_side=0, max_side=5),
    mutually_broadcastable_shapes(num_shapes=3, base_shape=(1100, 3), min_dims=1, max_dims=2),
    mutually_broadcastable_shapes(num_shapes=3, base_shape=(3, 19, 130), min_dims=1, max_dims=3),
    mutually_broadcastable_shapes(num_shapes=3, base_shape=(2, 4099), min_dims=1, max_dims=2),
)


def filled(shape, code, seed):
    values = ordinary(code, int(np.prod(shape)), np.random.default_rng(seed))
    return np.where(values == 0, np.ones(1, code), values).reshape(shape)


@pytest.mark.parametrize(
    ("name", "code"), [("fmod", "b"), ("fmod", "h"), ("fmod", "f"), ("fmod", "d"), ("divide", "D")]
)
@given(shapes, layouts, layouts, layouts)
def test_any_layout(name, code, target, shapes, first, second, third):
    x, y = (filled(shape, code, seed) for seed, shape in enumerate(shapes.input_shapes[:2]))
    assert_matches_numpy(name, first(x), second(y))
    out = third(np.zeros(shapes.result_shape, code))
    getattr(opskit, name)(first(x), second(y), out=out)
    assert_same_bits(out, getattr(np, name)(x, y, out=np.zeros_like(out)))


@given(shapes, layouts, layouts)
def test_where_with_casts(engine, shapes, first, second):
    x, y, mask = map(filled, shapes.input_shapes, "fhb", range(3))
    ours, theirs = (second(np.full(shapes.result_shape, 5.0)) for _ in range(2))
    for module, out in ((opskit, ours), (np, theirs)):
        module.remainder(first(x)[None], y[None], out=out[None], where=first(mask > 0))
    assert_same_bits(ours, theirs)


OVERLAPS = {
    "in place": lambda a: (a, a[::-1].copy(), a),
    "all one": lambda a: (a, a, a),
    "shifted forward": lambda a: (a.ravel()[:-1], a.ravel()[1:], a.ravel()[1:]),
    "shifted back": lambda a: (a.ravel()[1:], a.ravel()[:-1], a.ravel()[:-1]),
    "transposed": lambda a: (a, a.T, a),
    "reversed": lambda a: (a[::-1], a, a),
    "own row": lambda a: (a, a[7], a),
    "own element": lambda a: (a, a[7, 7, ...], a),
    "interleaved": lambda a: (a[:, ::2], a[:, 1::2], a[:, ::2]),
    "other byte order": lambda a: (a, a, a.view(a.dtype.newbyteorder())),
    "repeated output": lambda a: (a[:9], a[9:18], as_strided(a, (9, 150), (0, 8))),
}


@pytest.mark.parametrize("views", OVERLAPS.values(), ids=OVERLAPS)
def test_overlap(views, engine):
    ours, theirs = (filled((150, 150), "d", 0) for _ in range(2))
    ours[::40, 3] = theirs[::40, 3] = 1e200  # the slow path must still see the inputs
    for module, a in ((opskit, ours), (np, theirs)):
        module.remainder(*views(a))
    assert ours.tobytes() == theirs.tobytes()


def test_two_outputs_in_place(engine):
    x, y = filled(9000, "d", 0), filled(9000, "d", 1)
    expected = np.divmod(x, y)
    assert_same_bits(opskit.divmod(x, y, out=(y, x)), expected)


@pytest.mark.parametrize("offset", [0, 1, 16, 24, 32, 48])
@pytest.mark.parametrize("size", [2**17 + 3, *(cpu.BEYOND_THE_CACHE // 16 + n for n in (2, 3, 10))])
def test_nothing_is_written_around_an_output(size, offset, monkeypatch):
    monkeypatch.setattr(cpu, "streaming_pays", lambda: True)
    plans.clear()
    x = np.arange(float(size))
    x[size // 3] = 7 * 2.0**60 + 2.0**12 * (size // 3)  # takes the slow path; 2**12 is 1 modulo 7
    memory = np.zeros(x.nbytes + 128, "B")
    out = opskit.fmod(x, 7.0, out=memory[offset : offset + x.nbytes].view("d"))
    assert np.array_equal(out, np.arange(x.size) % 7)
    assert not memory[:offset].any()
    assert not memory[offset + x.nbytes :].any()


def _two_stores(x, a, b):
    a[...], b[...] = x * 2, x > 5


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x, a, b: m.frexp(x, out=(a, b.view("i")[: x.size])),
        lambda m, x, a, b: m.frexp(x, out=(a, b.view("i")[1 : x.size + 1])),
        lambda m, x, a, b: m.divmod(x, 7, out=(a, b)),
        lambda m, x, a, b: m.divmod(x, 7, out=(a, x)),
        lambda m, x, a, b: m.divmod(x, 7, out=(a, b[::-1])),
        lambda m, x, a, b: m.add(x, x[::-1], out=a),
        lambda m, x, a, b: m.add(x, x, out=a, where=x > 100),
        lambda m, x, a, b: m.add(x.reshape(-1, 300), x[:300], out=a.reshape(-1, 300)),
        lambda m, x, a, b: m.less(x, 100, out=a.view("?")[: x.size]),
        lambda m, x, a, b: getattr(m, "fuse", lambda f: f)(_two_stores)(x, a, b),
    ],
)
def test_streamed_outputs_beside_others(call, monkeypatch):
    for module in (cpu, stage_loops):
        monkeypatch.setattr(module, "streaming_pays", lambda: True)
        monkeypatch.setattr(module, "BEYOND_THE_CACHE", 0)
    plans.clear()
    ours, numpys = ([np.arange(300_000.0) % k for k in (251, 13, 17)] for _ in range(2))
    with opskit.options(engine="parallel"):
        call(opskit, *ours)
    plans.clear()
    call(np, *numpys)
    assert_same_bits(tuple(ours), tuple(numpys))


@pytest.mark.parametrize(
    "operands",
    [
        lambda a: (a, 3.0, a),
        lambda a: (a, np.ones(1000), a),
        lambda a: (a, np.ones(a.shape, "f4"), a),
        lambda a: (a[:, ::2], a[:, 1::2], a[:, ::2]),
    ],
)
def test_no_full_size_temporary(operands):
    args = operands(np.ones((1000, 1000)))
    opskit.remainder(*operands(np.ones((1000, 1000))))
    tracemalloc.start()
    opskit.remainder(*args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


@pytest.mark.exhaustive
def test_more_elements_than_int32_counts():
    x = np.zeros(2**31 + 5, "b")
    x[-6:] = 100
    opskit.remainder(x, 7, out=x)
    assert x[-7:].tolist() == [0] + [2] * 6
    assert np.count_nonzero(x) == 6


def test_more_axes_than_broadcast_shapes_takes():
    x = np.arange(20_000.0).reshape(2, *[1] * 38, -1)
    assert_same_bits(opskit.fuse(lambda x: 2 * x + 1)(x), 2 * x + 1)
    assert_same_bits(opskit.add.reduce(x, axis=-1), x.sum(axis=-1))
