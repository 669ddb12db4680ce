"""The numbers themselves: stream format 1, its lack of bias, and all that it must not depend on."""

import hashlib
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import opskit
from opskit.backends.planning import plan_for
from opskit.ir.builder import Builder
from opskit.random import Generator, philox4x32
from opskit.runtime.options import current
from tests.support.loops import sampled
from tests.support.stream import Stream, philox, width_for
from tests.support.values import LAYOUTS

# Both sides of each change of width, and counts that a modulo would bias.
COUNTS = [1, 2, 3, 192, 2**16 - 1, 2**16, 2**16 + 1, 3 * 2**30, 2**32, 2**32 + 1, 2**33]
COUNTS += [2**48 - 1, 2**48 + 1, 3 * 2**61, 2**63, 3 * 2**62, 2**64 - 1, 2**64]


@pytest.mark.parametrize(
    ("word", "answer"),
    [
        (0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        (2**32 - 1, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ],
)
def test_philox_known_answers(word, answer, engine):
    words = philox4x32([word] * 4, (word, word))
    assert words.dtype == np.uint32
    assert " ".join(f"{x:08x}" for x in words) == answer


def test_philox_broadcasts(target):
    rng = np.random.default_rng(0)
    counters, keys = rng.integers(2**32, size=(5, 1, 4)), rng.integers(2**32, size=(7, 2))

    def joined(words):
        return int.from_bytes(words.astype("<u4").tobytes(), "little")

    blocks = philox4x32(counters, keys)
    for i, j in np.ndindex(5, 7):
        assert joined(blocks[i, j]) == philox(joined(counters[i]), joined(keys[j]))


@pytest.mark.parametrize("count", COUNTS)
def test_integers_follow_the_format(count, target):
    position, low = 2**40 + 3, -(2**63)
    drawn = Generator(5).advance(position).integers(low, low + count, 9001)
    stream = Stream(5, position)
    for i in [*range(70), *range(4090, 4100), 9000]:
        assert drawn[i] == low + stream.below(count, i)


def test_each_element_follows_its_own_bounds(target):
    counts, stream = COUNTS * 5, Stream(6)
    drawn = Generator(6).integers(0, counts, dtype=np.uint64)
    assert drawn.tolist() == [stream.below(count, i) for i, count in enumerate(counts)]


@pytest.mark.parametrize("count", [65_175, 2**64 // 65_537 + 1])
def test_rejected_elements_retry_from_their_own_counters(count, target):
    width, size, stream = width_for(count), 2**19, Stream(7)
    words = Generator(7).integers(0, 2**width, size, np.uint64)
    rejected = np.flatnonzero((words * count & 2**width - 1) < 2**width % count).tolist()
    assert len(rejected) >= 3
    drawn = Generator(7).integers(0, count, size, np.uint64)
    for i in rejected:
        assert drawn[i] == stream.below(count, i) != int(words[i]) * count >> width
        assert drawn[i - 1] == stream.below(count, i - 1)
    assert np.array_equal(drawn, Generator(7).integers(0, np.full(size, count), dtype=np.uint64))


@pytest.mark.parametrize("form", ["32", "64", "128", "any"])
def test_the_edge_of_rejection(form):
    # No seed is known that rejects 128 bits, so the words are made to leave a chosen rest.
    odd = [3, 65_175, 2**16 + 1, 2**48 - 1, 2**48 + 1, 3 * 2**62 + 1, 2**64 - 1]
    cases = [
        (count, rest * pow(count, -1, 2**width) % 2**width, width)
        for count in odd
        if form in (str(width := width_for(count)), "any")
        for surplus in [2**width % count]
        for rest in (0, surplus - 1, surplus, count - 1, count, 2**width - 1)
    ]
    words = [word << (128 - width if form == "any" else 0) for _, word, width in cases]
    columns = [np.array([word % 2**64 for word in words], "I" if form == "32" else "Q")]
    columns += [np.array([word >> 64 for word in words], "Q")] * (form in ("128", "any"))
    stream = Stream(8, 9)
    rest = [[count - 1 for count, _, _ in cases], range(len(cases)), [9], [stream.key]]
    operands = [*columns, *(np.array(values, "Q") for values in rest), None]
    builder = Builder()
    loads = [builder.load(slot, x.dtype) for slot, x in enumerate(operands[:-1])]
    builder.store(len(loads), builder.call(f"draw_from_{form}", np.dtype("Q"), *loads))
    plan_for(builder.finish(), operands, current.get(), 1).run(operands)
    expected = [stream.below(count, i, word) for i, (count, word, _) in enumerate(cases)]
    assert operands[-1].tolist() == expected


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_floats_follow_the_format(dtype, target):
    stream, (low, high) = Stream(9), np.array([-0.3, 7.1], dtype)
    fractions = [stream.fraction(dtype, i) for i in range(99)]
    assert Generator(9).random(99, dtype).tolist() == fractions
    exact = [float(x * Fraction(float(high - low)) + Fraction(float(low))) for x in fractions]
    assert np.array_equal(Generator(9).uniform(-0.3, 7.1, 99, dtype), np.array(exact, dtype))


# These may never change.
DIGESTS = {
    "uint8": (lambda g: g.integers(3, 195, 300_000, np.uint8), "56c443b5adfc9527"),
    "retries": (lambda g: g.integers(65_175, size=300_000), "75731c2ea64fba3d"),
    "64-bit words": (lambda g: g.integers(3 * 2**30, size=300_000), "28c2b3901ad9015a"),
    "128-bit words": (lambda g: g.integers(-(2**62), 2**63, 300_000), "afad09647650d79e"),
    "array bounds": (lambda g: g.integers(0, COUNTS, (999, 18), np.uint64), "094ea23317b3c303"),
    "float32": (lambda g: g.random(9999, np.float32), "1aead4670214f4e5"),
    "float64": (lambda g: g.random(9999), "8d64ac34020d3879"),
    "uniform": (lambda g: g.uniform(-0.3, 7.1, 9999), "7504ef0ddfe95b03"),
    "a grandchild": (
        lambda g: g.spawn(3)[2].spawn(1)[0].integers(100, size=99),
        "27f94b90461dba7e",
    ),
}


@pytest.mark.parametrize(("draw", "digest"), DIGESTS.values(), ids=DIGESTS)
def test_format_1_is_pinned(draw, digest, target):
    restored = Generator()
    restored.state = {
        "version": 1,
        "key": [788686142, 524549229],
        "position": 2,
        "seed_sequence": {
            "entropy": 2011,
            "spawn_key": [],
            "pool_size": 4,
            "n_children_spawned": 0,
        },
    }
    for generator in (Generator(2011).advance(2), restored):
        assert hashlib.sha256(draw(generator).tobytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    ("count", "dtype"), [(192, "B"), (3 * 2**14, "H"), (3 * 2**30, "Q"), (3 * 2**62, "Q")]
)
def test_no_bias(count, dtype, target):
    drawn = Generator(10).integers(0, count, 2**19, dtype)
    # A modulo favours the first third, and a product without rejection every third value.
    for bins in (drawn // (count // 48), drawn % 48, drawn[::2] % 3 * 3 + drawn[1::2] % 3):
        assert chisquare(np.bincount(bins.astype(int))).pvalue > 1e-3


def test_the_whole_of_int64_and_three_quarters_of_uint32(engine):
    opskit.random.seed(11)
    assert abs((opskit.random.randint(0, 3 * 2**30, 10**5, "i8") < 2**30).mean() - 1 / 3) < 0.01
    assert abs((opskit.random.randint(-(2**63), 2**63, 10**5, "i8") < 0).mean() - 0.5) < 0.01


def test_calls_and_widths_share_no_words(target):
    generator = Generator(12)
    draws = [generator.integers(0, 2**64, size, "Q") for size in (1, 3, 2**17, 1, 2**10)]
    draws.append(Generator(12).integers(0, 2**64 - 1, 2**10, "Q"))
    draws.append(Generator(12).integers(0, 2**32, 2**10, "Q").astype("I").view("Q"))
    words = np.concatenate(draws)
    assert np.unique(words).size == words.size


@pytest.mark.parametrize("count", [100, 10**6, 3 * 2**61])
def test_a_short_draw_is_a_prefix_on_any_number_of_threads(count, engine):
    with opskit.options(engine="parallel", threads=2):
        long = Generator(13).integers(count, size=50_001)
    assert Generator(13).integers(count) == long[0]
    for size in (0, 1, 7, 4097, 50_001):
        assert np.array_equal(Generator(13).integers(count, size=size), long[:size])


@given(
    st.sampled_from(list(LAYOUTS.values())),
    st.sampled_from([(), (5,), (3, 0), (1100, 3), (3, 19, 130), (2, 4099)]),
)
def test_layout_changes_nothing(target, layout, shape):
    a = layout(np.zeros(shape, np.int64))
    assert Generator(14).random_(a, -5, 1000) is a
    assert np.array_equal(a, Generator(14).integers(-5, 1000, shape))


@pytest.mark.parametrize("dtype", sampled([*"?bBhHiIQefd"], 2))
def test_the_dtype_changes_nothing(dtype, target):
    high = 2 if dtype == "?" else 100
    filled = Generator(15).random_(np.empty(5000, dtype), high)
    assert np.array_equal(filled, Generator(15).integers(high, size=5000))


@pytest.mark.exhaustive
def test_more_elements_than_uint32_counts():
    drawn, stream = Generator(16).integers(0, 200, 2**32 + 9, "B"), Stream(16)
    assert drawn[-18:].tolist() == [stream.below(200, i) for i in range(2**32 - 9, 2**32 + 9)]
