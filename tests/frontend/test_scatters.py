"""`bincount`, `histogram` and `ufunc.at` against NumPy's. Floats must meet in its order."""

import collections

import numpy as np
import pytest

import opskit
from opskit.frontend import histograms
from tests.support.oracle import (
    assert_matches_numpy,
    assert_same_bits,
    assert_same_outcome,
    outcome,
)
from tests.support.values import LAYOUTS

RNG = np.random.default_rng(0)
SIZE = 140_001  # over two of the blocks in which NumPy's histogram sums
X, WEIGHTS = RNG.normal(size=SIZE), RNG.normal(size=SIZE) * 10.0 ** RNG.integers(-9, 9, SIZE)
INDEX = RNG.integers(50, size=SIZE)
ROWS, COLUMNS = INDEX[:900] - 25, RNG.integers(3, size=900)
FORCES = WEIGHTS[:2700].reshape(900, 3)


def uses_a_kernel(function, *args, **keywords):
    return opskit.explain(function, *args, **keywords).engine != "numpy"


def assert_at_matches(name, a, *args, arrange=np.copy):
    ours, theirs = arrange(a), arrange(a)
    outcomes = [outcome(getattr(m, name).at, x, *args) for m, x in ((opskit, ours), (np, theirs))]
    assert outcomes[0] == outcomes[1]
    assert_same_bits(ours, theirs)


AT = {
    "vector": ("add", X[:50], ROWS, WEIGHTS[:900]),
    "scalar": ("add", X[:50], ROWS, 0.1),
    "rows": ("add", FORCES[:50], ROWS, FORCES),
    "one row for all": ("add", FORCES[:50], ROWS, [0.1, 0.2, 0.3]),
    "wide rows": ("add", X[:500].reshape(50, 5, 2), ROWS, WEIGHTS[:9000].reshape(900, 5, 2)),
    "two axes": ("add", FORCES[:50], (ROWS, COLUMNS.astype("B")), WEIGHTS[:900]),
    "broadcast indices": ("add", FORCES[:50], (ROWS[:, None], [0, 0, 2]), FORCES),
    "transposed indices": ("add", X[:50], ROWS.reshape(30, 30).T, WEIGHTS[:900].reshape(30, 30)),
    "narrower table": ("subtract", X[:50].astype("f"), ROWS.astype("i"), WEIGHTS[:900]),
    "wrapping": ("add", np.zeros(50, "B"), ROWS.tolist(), 300),
    "complex": ("add", X[:100].view("D"), ROWS, WEIGHTS[:1800].view("D")),
    "maximum": ("maximum", FORCES[:50], ROWS, np.where(FORCES > 1e8, np.nan, FORCES)),
    "fmin": ("fmin", np.full(50, np.nan), ROWS, WEIGHTS[:900]),
    "overflow": ("add", X[:50], ROWS, 1e308),
    "overflow in rows": ("add", FORCES[:50], ROWS, [1e308, np.inf, 0]),
}


@pytest.mark.parametrize("case", AT.values(), ids=AT)
def test_at(case, target):
    assert uses_a_kernel(getattr(opskit, case[0]).at, *case[1:])
    assert_at_matches(*case)


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(arrange, target):
    assert_at_matches("add", FORCES[:50], arrange(ROWS), arrange(FORCES), arrange=arrange)
    assert_matches_numpy("bincount", arrange(INDEX))
    assert_matches_numpy("bincount", arrange(INDEX), arrange(WEIGHTS))
    table = X[1:].reshape(-1, 7)
    assert_same_bits(opskit.histogram(arrange(table)), np.histogram(table))
    ours = opskit.histogram(arrange(table), weights=arrange(table))
    assert_same_bits(ours, np.histogram(table, weights=arrange(table)))


def test_operands_that_overlap_the_table_are_read_first(target):
    ours, theirs = INDEX[:50].copy(), INDEX[:50].copy()
    opskit.add.at(ours, ours, ours[::-1])
    np.add.at(theirs, theirs, theirs[::-1])
    assert_same_bits(ours, theirs)


@pytest.mark.parametrize("bad", [200, -201, 2**40])
def test_a_bad_index_writes_nothing(bad, target):
    a = np.zeros((200, 3))
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 0 with size 200"):
        opskit.add.at(a, [*ROWS, bad], 1.0)
    assert not a.any()


def test_other_forms_of_at_are_numpys(target):
    for args in [(X[:50] > 0, 1.0), (slice(9), 1.0), (ROWS, FORCES), (ROWS,), ([], 1.0)]:
        assert not uses_a_kernel(opskit.add.at, X[:50], *args)
        assert_at_matches("add", X[:50], *args)


BINCOUNT = {
    "few bins": (INDEX,),
    "many bins": (RNG.integers(10**6, size=SIZE),),
    "bytes": ((INDEX + 200).astype("B"), None, 300),
    "weights": (INDEX.tolist(), WEIGHTS.astype("f"), 60),
    "overflow": (INDEX, np.full(SIZE, 1e308)),
    "negative": (np.append(INDEX, -1),),
    "negative byte": (np.array([1, -128], "b"),),
    "a table that grows": (np.arange(400_000) // 900, np.linspace(0, 1, 400_000), 3),
    "late and large": (np.append(np.arange(50_000) % 7, [7, 10**6]), np.linspace(0, 1, 50_002)),
    "late and negative": (np.append(np.arange(50_000) % 7, -1).astype("b"), np.ones(50_001), 300),
}


@pytest.mark.parametrize("args", BINCOUNT.values(), ids=BINCOUNT)
def test_bincount(args, engine):
    assert uses_a_kernel(opskit.bincount, *args)
    assert_same_outcome(*(outcome(m.bincount, *args) for m in (opskit, np)))


@pytest.mark.parametrize("args", [(X,), (INDEX, X[1:]), (INDEX, None, -1), ([[1]],), (INDEX[:0],)])
def test_numpy_takes_any_other_bincount(args, target):
    assert_same_outcome(*(outcome(m.bincount, *args) for m in (opskit, np)))


def around_edges(edges, code):
    x = np.asarray(edges).astype(code)
    if code in "fd":
        x = np.concatenate([x, *(np.nextafter(x, side) for side in (-np.inf, np.inf)), [np.nan]])
    return np.concatenate([x, (X[:3000] * 40)]).astype(code)


@pytest.mark.parametrize("code", "dfl")
def test_numbers_at_the_edges_of_bins(code, target):
    rng = np.random.default_rng(1)
    for _ in range(60):
        bins, low = rng.choice([1, 2, 7, 100, 3000]), rng.choice([0, -33.3, 0.1, 1e3, 1e6])
        span = float(low), float(low + rng.choice([0.7, 1, 100]))
        even, uneven = np.linspace(*span, bins + 1), np.sort(rng.normal(size=bins + 1) * 40).round()
        calls = [(even, (bins, span)), (even, (even,)), (uneven, (uneven,))]
        for edges, args in [*calls, (uneven, ([-np.inf, *uneven, np.inf],))]:
            x = around_edges(edges, code)
            assert_same_outcome(*(outcome(m.histogram, x, *args) for m in (opskit, np)))


@pytest.mark.parametrize("code", "df")
def test_one_number_near_an_edge_among_many_that_are_not(code, target):
    for bins, low, high in (7, 0.1, 0.8), (1000, -33.3, 1e3), (50, 1e6, 1e6 + 100):
        edges = np.histogram_bin_edges(np.zeros(1, code), bins, (low, high))
        near = around_edges(edges, code)[: 3 * bins + 4]
        x = np.full((len(near), 300), (edges[2] + edges[3]) / 2, code)
        x[:, 0], x[:, 1], x[:, 2] = near, -np.inf, 2 * high
        assert_same_bits(*(m.histogram(x, bins, (low, high)) for m in (opskit, np)))


HISTOGRAM = {
    "default": (X, {}),
    "density": (X, {"bins": 50, "density": True}),
    "estimator": (X, {"bins": "sturges"}),
    "integers": (INDEX, {"bins": np.arange(40)}),
    "constant": (np.ones(99), {}),
    "weights": (X, {"bins": 9, "range": (-1, 2), "weights": WEIGHTS}),
    "narrow weights": (X, {"weights": WEIGHTS.astype("f"), "density": True}),
    "integer weights": (X, {"weights": INDEX}),
    "NaN": (np.append(X, np.nan), {}),
    "no bins": (X, {"bins": 0}),
    "falling edges": (X, {"bins": [2, 1]}),
    "large integers": (INDEX + 2**60, {"bins": [2**60, 2**60 + 9]}),
}


@pytest.mark.parametrize(("x", "keywords"), HISTOGRAM.values(), ids=HISTOGRAM)
def test_histogram(x, keywords, target, monkeypatch):
    monkeypatch.setattr(histograms, "MAX_TABLES", 0)  # a block for each thread at a time
    assert uses_a_kernel(opskit.histogram, x, **keywords)
    assert_same_outcome(*(outcome(m.histogram, x, **keywords) for m in (opskit, np)))


def test_a_named_tuple_of_indices_is_a_tuple():
    rows, columns = np.random.default_rng(0).integers(0, 10, (2, 20_000))
    ours, theirs = np.zeros((2, 10, 10))
    for module, grid in ((opskit, ours), (np, theirs)):
        module.add.at(grid, collections.namedtuple("Cell", "i j")(rows, columns), 1.0)
    assert np.array_equal(ours, theirs)
