"""The generator's interface: bounds, shapes, state and refusals."""

import copy
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opskit
from opskit.random import Generator, default_rng, philox4x32
from tests.support.loops import sampled
from tests.support.stream import Stream


@pytest.mark.parametrize(
    ("method", "args", "keywords"),
    [
        ("integers", (5,), {}),
        ("integers", (5,), {"dtype": int}),
        ("integers", (2,), {"dtype": bool}),
        ("integers", (np.int8(5), np.array(9), ()), {}),
        ("integers", (0, 1e3, [2, 3], "u2"), {}),
        ("integers", ([1, 2, 3], [[9], [8]]), {}),
        ("integers", ([1, 2, 3], 9, (4, 3)), {}),
        ("integers", ([], 9), {}),
        ("integers", (0, 0, (3, 0)), {}),
        ("integers", ([1, 2], 5, 0), {}),
        ("random", (), {}),
        ("random", (None, np.float32), {}),
        ("random", ((2, 3), np.float32), {}),
        ("uniform", (), {}),
        ("uniform", ([1, 2], 5), {}),
        ("uniform", (1, 1, 3), {}),
    ],
)
def test_results_have_numpys_type_and_shape(method, args, keywords):
    ours, theirs = (
        getattr(m.random.default_rng(0), method)(*args, **keywords) for m in (opskit, np)
    )
    assert type(ours) is type(theirs)
    assert (np.shape(ours), np.asarray(ours).dtype) == (np.shape(theirs), np.asarray(theirs).dtype)


@pytest.mark.parametrize("dtype", sampled([*"bBhHiIqQ"], 2, seed=1))
def test_the_ends_of_a_dtype(dtype, target):
    least, greatest, stream = np.iinfo(dtype).min, np.iinfo(dtype).max, Stream(1)
    expected = [least + stream.below(greatest + 1 - least, i) for i in range(50)]
    ends = np.full(50, least, dtype), np.full(50, greatest, dtype)
    for drawn in (
        Generator(1).integers(least, greatest + 1, 50, dtype),
        Generator(1).integers(least, greatest, 50, dtype, endpoint=True),
        Generator(1).integers(*ends, dtype=dtype, endpoint=True),
        Generator(1).integers(ends[0], [greatest + 1] * 50, dtype=dtype),
    ):
        assert (drawn.dtype, drawn.tolist()) == (dtype, expected)
    assert Generator(1).integers(greatest, greatest, dtype=dtype, endpoint=True) == greatest


def test_a_list_of_bounds_is_not_rounded():
    lows = [-(2**63), 2**63 - 1, 2**53 + 1]
    assert Generator().integers(lows, [low + 1 for low in lows]).tolist() == lows


@pytest.mark.parametrize(
    ("dtype", "top"),
    [("?", 1), ("b", 127), ("B", 255), ("q", 2**63 - 1), ("e", 2048), ("f", 2**24), ("d", 2**53)],
)
def test_the_default_range_of_a_fill(dtype, top, target):
    filled, stream = Generator(2).random_(np.empty(50, dtype)), Stream(2)
    assert filled.tolist() == [stream.below(top + 1, i) for i in range(50)]


def test_a_fill_leaves_its_surroundings_and_keeps_its_type(tmp_path):
    mapped = np.memmap(tmp_path / "numbers", np.int64, "w+", shape=(90, 90))
    inner = mapped[1:-1, 1:-1:2]
    assert Generator(3).random_(inner, 1, 9) is inner
    assert np.count_nonzero(mapped) == inner.size == np.count_nonzero(inner)


def test_out_may_be_its_own_bounds():
    highs = np.arange(1, 9000)
    expected = Generator(4).integers(0, highs[::-1])
    assert Generator(4).integers(0, highs[::-1], out=highs) is highs
    assert np.array_equal(highs, expected)


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_uniform_never_reaches_high(dtype, target):
    high = np.nextafter(np.ones((), dtype), 2)
    assert (Generator(5).uniform(1, high, 999, dtype) == 1).all()


def _read_only():
    return np.broadcast_to(np.int64(0), 4)


REFUSED = [
    (lambda g, a: g.random_(a, 5, 5), ValueError, "low is 5 and high is 5"),
    (lambda g, a: g.random_(a, -3), ValueError, "low is 0 and high is -3"),
    (lambda g, a: g.integers(5, 4, endpoint=True), ValueError, "low > high"),
    (lambda g, a: g.random_(a, [1, 2, 7, 3], 7), ValueError, "low is 7 and high is 7"),
    (lambda g, a: g.random_(a, 2**63 + 1), ValueError, f"high .* int64: {2**63 + 1}"),
    (lambda g, a: g.random_(a.view("B"), -1, 5), ValueError, "low .* uint8: -1"),
    (lambda g, a: g.integers([9, 256], dtype="B", endpoint=True), ValueError, "uint8: 256"),
    (lambda g, a: g.random_(a.view("?"), 3), ValueError, "bool: 3"),
    (lambda g, a: g.random_(a.view("e"), 2050), ValueError, "float16: 2050"),
    (lambda g, a: g.random_(a.view("d"), -(2**53) - 1, 0), ValueError, f"{-(2**53) - 1}"),
    (lambda g, a: g.random_(a, 2.5), ValueError, "whole number, not 2.5"),
    (lambda g, a: g.random_(a, np.inf), ValueError, "whole number, not inf"),
    (lambda g, a: g.random_(a, "9"), TypeError, "must be integers"),
    (lambda g, a: g.integers(None), TypeError, "must be integers"),
    (lambda g, a: g.random_(a.view("D")), TypeError, "complex128"),
    (lambda g, a: g.random_([1, 2]), TypeError, "not list"),
    (lambda g, a: g.random_(_read_only()), ValueError, "read-only"),
    (lambda g, a: g.random_(a, [[5], [6]]), ValueError, "do not broadcast"),
    (lambda g, a: g.integers(5, size=3, out=a), ValueError, "does not match"),
    (lambda g, a: g.integers(5, dtype="i4", out=a), TypeError, "int64, but dtype is int32"),
    (lambda g, a: g.integers(5, out=a, chunks=2), TypeError, "not both"),
    (lambda g, a: g.integers(5, dtype=float), TypeError, "float64"),
    (lambda g, a: g.integers(5, size=-1), ValueError, "negative"),
    (lambda g, a: g.integers(5, size=2.0), TypeError, "integer"),
    (lambda g, a: g.integers(5, size=(2**30, 2**27)), ValueError, "at most"),
    (lambda g, a: g.random(3, "e"), TypeError, "float16"),
    (lambda g, a: g.uniform(2, [3, 1]), ValueError, "low is 2 and high is 1"),
    (lambda g, a: g.uniform(0, 1e39, dtype="f"), ValueError, "not finite in float32"),
    (lambda g, a: g.uniform(np.nan), ValueError, "low is nan"),
    (lambda g, a: g.uniform(0, 1j), TypeError, "real"),
    (lambda g, a: g.advance(-1), ValueError, "delta"),
    (lambda g, a: g.advance(2**64 - 1), ValueError, "past the end"),
    (lambda g, a: g.spawn(-1), ValueError, "n_children"),
    (lambda g, a: setattr(g, "state", np.random.PCG64().state), ValueError, "version 1"),
    (lambda g, a: setattr(g, "state", {"version": 1}), ValueError, "lacks key"),
    (lambda g, a: setattr(g, "state", g.state | {"key": [1, 2**32]}), ValueError, "key"),
    (lambda g, a: setattr(g, "state", Generator().state | {"position": -1}), ValueError, "-1"),
    (lambda g, a: setattr(g, "state", g.state | {"seed_sequence": {}}), ValueError, "entropy"),
    (lambda g, a: philox4x32([0] * 3, [0] * 2), ValueError, "4 words"),
    (lambda g, a: philox4x32([0] * 4, [0, -1]), ValueError, "key holds -1"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_a_refused_call_changes_nothing(call, error, message):
    generator, a = Generator(6).advance(1), np.arange(4)
    with pytest.raises(error, match=message):
        call(generator, a)
    assert generator.state == Generator(6).advance(1).state
    assert a.tolist() == [0, 1, 2, 3]


def test_seeds_are_numpys():
    for seed in (0, 2**200, [1, 2, 3], np.array([4, 5])):
        sequence = np.random.SeedSequence(seed)
        assert Generator(seed).state == default_rng(sequence).state
        assert Generator(seed).state["key"] == sequence.generate_state(2).tolist()
    assert Generator().state["key"] != Generator().state["key"]
    assert default_rng(generator := Generator()) is generator
    with pytest.raises(ValueError, match="non-negative"):
        Generator(-1)


def test_advance_skips_calls_of_any_size():
    generator = Generator(7)
    generator.integers(9), generator.random(0), generator.random_(np.empty(99_999, int), 9)
    assert generator.random() == Generator(7).advance(3).random()


def _through_json(generator):
    restored = Generator()
    restored.state = json.loads(json.dumps(generator.state))
    return restored


@pytest.mark.parametrize(
    "clone", [copy.copy, _through_json, lambda g: pickle.loads(pickle.dumps(g))]
)
@pytest.mark.parametrize("seed", [np.array([8, 9]), [[1, 2], 3], ["0x10", 2**70]], ids=str)
def test_a_copy_goes_on_alike(clone, seed):
    generator = Generator(seed).spawn(2)[1].advance(5)
    generator.spawn(1)
    twin = clone(generator)
    assert np.array_equal(twin.random(9), generator.random(9))
    assert twin.spawn(1)[0].random() == generator.spawn(1)[0].random()


# What release 0.1.0 stored for Generator(2011).spawn(3)[2].advance(5), once that had a child.
STORED_PICKLE = (
    b"\x80\x05\x95\xad\x00\x00\x00\x00\x00\x00\x00\x8c\ropskit.random\x94\x8c\tGenerator\x94\x93"
    b"\x94)\x81\x94}\x94(\x8c\x07version\x94K\x01\x8c\x03key\x94]\x94(J\xf9\r\xd2T\x8a\x05b\xa1U"
    b"\xcc\x00e\x8c\x08position\x94K\x05\x8c\rseed_sequence\x94}\x94(\x8c\x07entropy\x94M\xdb\x07"
    b"\x8c\tspawn_key\x94]\x94K\x02a\x8c\tpool_size\x94K\x04\x8c\x12n_children_spawned\x94K\x01uub."
)
STORED_JSON = (
    b'{"version": 1, "key": [1423052281, 3428163938], "position": 5, "seed_sequence": '
    b'{"entropy": 2011, "spawn_key": [2], "pool_size": 4, "n_children_spawned": 1}}'
)


def test_a_stored_generator_goes_on_as_it_did():
    restored = Generator()
    restored.state = json.loads(STORED_JSON)
    for generator in (restored, pickle.loads(STORED_PICKLE)):
        assert generator.state == json.loads(STORED_JSON)
        assert generator.integers(1000, size=4).tolist() == [249, 217, 692, 215]
        assert generator.spawn(1)[0].integers(1000, size=4).tolist() == [576, 3, 385, 292]


def test_children_are_those_of_the_seed_sequence():
    parent = Generator(9)
    children = parent.spawn(2) + parent.spawn(1)
    assert [g.state for g in children] == [
        Generator(seeds).state for seeds in np.random.SeedSequence(9).spawn(3)
    ]
    assert parent.random() == Generator(9).random()


def test_threads_that_share_a_generator_get_different_calls(engine):
    shared, alone = Generator(10), Generator(10)
    with ThreadPoolExecutor(4) as threads:
        drawn = list(threads.map(lambda _: shared.random(20_000).tobytes(), range(200)))
    assert sorted(drawn) == sorted(alone.random(20_000).tobytes() for _ in range(200))


def test_the_module_functions_share_one_generator():
    opskit.random.seed(11)
    generator, module = Generator(11), opskit.random
    assert type(first := module.randint(10**6)) is int
    assert first == generator.integers(10**6)
    assert (module.random(), module.uniform(2, 3)) == (generator.random(), generator.uniform(2, 3))
    assert np.array_equal(module.random_(np.empty(9, int), 9), generator.integers(9, size=9))


def test_numba_and_dask_load_only_when_needed():
    script = (
        "import sys, opskit; g = opskit.random.default_rng(0); assert 'numba' not in sys.modules;"
        "g.random(3); assert 'dask' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
