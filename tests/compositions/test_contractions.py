"""`dot`, `@` and `einsum` of thin operands are products and sums of a fused function."""

import itertools
import warnings

import numpy as np
import pytest
from numpy.linalg import norm

import opskit
from tests.support.fused import assert_fuses
from tests.support.oracle import assert_same_bits

N = 9000
DOT_WARNS = np.lib.NumpyVersion(np.__version__) >= "2.3.0"
THIN = {
    "vectors": (lambda a, b: (np.dot(a, b), a @ b, a.dot(b)), (N,), (N,)),
    "rows": (lambda a, b: (a @ b, np.dot(a, b)), (N, 3), (3,)),
    "columns": (lambda a, b: (a @ b, b.T @ a), (N,), (N, 16)),
    "a small matrix": (lambda a, b: (a @ b, b @ a.T), (N, 2), (2, 2)),
    "a transform": (lambda a, b: (a @ b, b @ a.T), (N, 4), (4, 4)),
    "many rows": (lambda a, b: (a @ b, np.dot(a, b[:, :2]), a @ b[:, :16].T), (N, 16), (16, 16)),
    "long sums": (lambda a, b: (a.T @ b, np.dot(b.T, b), b[1:].T @ a[:-1]), (N, 2), (N, 16)),
    "a stack": (np.matmul, (N, 3, 3), (N, 3, 1)),
    "a stack and a vector": (np.dot, (N, 2, 3), (3,)),
    "row by row": (lambda a, b: np.einsum("ij,ij->i", a, b), (N, 3), (N, 3)),
    "implicit": (lambda a, b: (np.einsum("ij, j", a, b), np.einsum("ij->j", a)), (N, 3), (3,)),
    "three operands": (lambda a, b: np.einsum("nd,de,ne->n", a, b, a), (N, 2), (2, 2)),
    "two axes kept": (lambda a, b: np.einsum("nkd,nk->nk", a, b), (N, 2, 3), (N, 2)),
    "norms": (lambda a, b: (norm(a), norm(a, "fro"), norm(b, 2), norm(b, np.inf)), (N, 3), (N,)),
}
OTHERS = {
    "other norms": (lambda a, b: (norm(a, 1), norm(a, keepdims=True), norm(b[::2])), (N, 3), (N,)),
    "a Gram matrix": (lambda a, b: (a.T @ b, np.einsum("ni,nj", a, b[:, :3])), (N, 2), (N, 17)),
    "a wide matrix and a vector": (np.matmul, (100, 90), (90,)),
    "wide": (np.matmul, (100, 100), (100, 100)),
    "unequal": (np.dot, (N, 3), (4,)),
    "no broadcasting in the sum": (np.matmul, (N, 3), (1,)),
    "a broadcast stack": (np.matmul, (N, 3, 3), (1, 3, 1)),
    "a scalar": (lambda a, b: (np.dot(a, 2), np.dot(a, b[0])), (N,), (1,)),
    "a method that scalars lack": (lambda a, b: a.max().dot(a), (N,), (1,)),
    "a diagonal": (lambda a, b: np.einsum("nii,i->n", a, b), (N, 2, 2), (2,)),
    "an ellipsis": (lambda a, b: np.einsum("...j,j", a, b), (N, 2), (2,)),
    "turned": (lambda a, b: np.einsum("nkd,d->kn", a, b), (N, 2, 3), (3,)),
    "a view": (lambda a, b: np.einsum("ij->ji", a), (N, 2), (2,)),
    "invalid": (lambda a, b: np.einsum("ij,j->k", a, b), (N, 2), (2,)),
    "by numbers": (lambda a, b: np.einsum(a, [0, 1], b, [1]), (N, 2), (2,)),
    "into an output": (lambda a, b: np.matmul(a, b, np.empty(N, a.dtype)), (N, 2), (2,)),
}


def whole_numbers(shapes, codes="dd", order="C"):
    """Their sums are exact in any order."""
    rng = np.random.default_rng(0)
    return [
        rng.integers(1, 4, x).astype(code, order) for x, code in zip(shapes, codes, strict=True)
    ]


@pytest.mark.parametrize("name", THIN | OTHERS)
def test_it_is_numpys(interpreted, name):
    function, *shapes = (THIN | OTHERS)[name]
    for codes, order in itertools.product(["dd", "fi", "il", "??", "Dd"], "CF"):
        assert_fuses(function, lambda c=codes, o=order: whole_numbers(shapes, c, o))


@pytest.mark.parametrize("name", THIN)
def test_it_is_no_graph_break(interpreted, name):
    function, *shapes = THIN[name]
    said = opskit.explain(opskit.fuse(lambda a, b: function(a * 2, b)), *whole_numbers(shapes))
    assert said.kernels and not said.breaks


@pytest.mark.parametrize("name", THIN)
def test_operands_may_be_byte_swapped_or_memory_mapped(interpreted, name, tmp_path):
    function, *shapes = THIN[name]
    a, b = (np.random.default_rng(0).normal(size=shape) for shape in shapes)
    np.save(tmp_path / "a.npy", a)
    fused = opskit.fuse(function)
    for other in (a.astype(">d"), np.load(tmp_path / "a.npy", mmap_mode="r")):
        np.testing.assert_equal(fused(other, b), fused(a, b))
    np.save(tmp_path / "whole.npy", whole_numbers(shapes)[0])
    mapped = np.load(tmp_path / "whole.npy", mmap_mode="r")
    assert_fuses(function, lambda: (mapped, whole_numbers(shapes)[1].astype(">d")))
    assert_fuses(lambda x: np.dot(x.reshape(-1, 4).T, x.reshape(-1, 4)), lambda: [mapped])


@pytest.mark.parametrize("size", [100, N])
def test_the_bits_do_not_depend_on_who_runs_it(size, request):
    a, b = np.random.default_rng(0).normal(size=(2, size))
    expected = opskit.sum(a * b) if size == N else a @ b
    for engine in ("auto", "serial", "parallel"):
        with opskit.options(engine=engine):
            assert_same_bits(opskit.fuse(lambda a, b: (a * 1) @ b)(a, b), expected)
    assert_same_bits(opskit.fuse(np.dot)(a.tolist(), b), expected)
    request.getfixturevalue("one_by_one")
    assert_same_bits(opskit.fuse(lambda a, b: (a * 1) @ b)(a, b), expected)


LAYOUTS = [
    np.asarray,
    np.asfortranarray,
    lambda x: np.repeat(x, 2, 1)[:, ::2],
    lambda x: np.pad(x, ((0, 0), (1, 40)))[:, 1:-40],
    lambda x: x.astype(x.dtype.newbyteorder()),
]


@pytest.mark.parametrize(
    ("left", "right", "code"),
    [
        ((22_000, 3), (3, 2), "d"),
        ((14_000, 5), (5, 7), "f"),
        ((4100, 16), (16, 8), "d"),
        ((17_000, 4), (4, 12), "i"),
        ((3, 14_000), (14_000, 5), "d"),
        ((16, 4096), (4096, 16), "f"),
    ],
)
def test_a_thin_product_has_the_same_bits_however_its_operands_come(left, right, code, target):
    rng = np.random.default_rng(0)
    a, b = ((rng.normal(size=shape) * 9).astype(code) for shape in (left, right))
    found = opskit.fuse(np.matmul)(a, b)
    bound = 16 * np.finfo(code.replace("i", "d")).eps * (abs(a) @ abs(b))
    assert (abs(found - a.astype("g") @ b.astype("g")) <= bound).all()
    assert_same_bits(opskit.fuse(lambda a, b: (a * 1) @ (b * 1))(a, b), found)
    for arrange in LAYOUTS:
        assert_same_bits(opskit.fuse(np.matmul)(arrange(a), arrange(b)), found)


@pytest.mark.parametrize("length", [4096, 4097, 4351, 4352, 5000])
def test_long_sums_of_any_length(interpreted, length):
    assert_fuses(lambda a, b: a.T @ b, lambda: whole_numbers([(length, 16), (length, 3)]))


def test_a_longer_formula_over_short_rows_keeps_whole_vectors():
    def blend(front, back, opacity):
        alpha = opacity[:, None]
        return np.clip(front * alpha + back * (1 - alpha) + 0.5, 0, 255).astype(np.uint8)

    arguments = whole_numbers([(30_000, 4), (30_000, 4), (30_000,)], "BBf")
    report = opskit.explain(opskit.fuse(blend), *arguments)
    assert report.source and "_lanes" not in report.source


@pytest.mark.parametrize("columns", [3, 7, 8])
def test_short_rows_report_errors_update_in_place_and_stream(columns, target):
    def function(x, u, w):
        x += u[:, :1] * w[0] / u[:, 1:2] + u[:, 2:]
        return np.bincount((u[:, :1] * w[0] + u[:, 1:2] + u[:, 2:]).astype(int).ravel())

    def arguments(bad_row):
        rows = 2**20 // columns + 1
        x, u, w = whole_numbers([(rows, columns), (rows, 3), (1, columns)], "ddd")
        u[bad_row, 1] = 0
        return x, u, w

    assert "_lanes" in opskit.explain(opskit.fuse(function), *arguments([])).source
    for bad_row in ([], 0, 777, -1):
        assert_fuses(function, lambda row=bad_row: arguments(row))


def test_a_tiny_term_is_no_underflow(interpreted):
    a, b = whole_numbers([(N, 8), (8, 8)])
    a[5, 1] = b[1, 2] = 1e-300
    with np.errstate(all="raise"):
        assert_same_bits(opskit.fuse(np.matmul)(a, b)[6:], a[6:] @ b)


def test_an_overflow_is_reported_once_under_the_products_name(interpreted):
    x = np.resize([1e154, 1e200], N)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert opskit.fuse(lambda x: (x @ x, np.einsum("i,i", x, x)))(x) == (np.inf, np.inf)
    assert [str(each.message) for each in caught] == ["overflow encountered in matmul"]
    for function in (norm, opskit.fuse(lambda x: norm(x))):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert function(x) == np.inf
        assert [str(each.message) for each in caught] == ["overflow encountered in dot"] * DOT_WARNS


def test_products_and_pieces_on_the_gpu(gpu):
    def function(x, w):
        u = np.roll(x, 1, 0) + np.pad(x, 1)[2:, 1:-1]
        return np.einsum("ij,ij->i", u, x), u @ w, u @ x[:3], np.vstack([x, u])

    x, w = whole_numbers([(40, 3), (3,)])
    ours = opskit.fuse(function)(gpu.to_device(x), gpu.to_device(w))
    for our, their in zip(ours, function(x, w), strict=True):
        assert_same_bits(gpu.to_host(our), their)


def test_long_sums_on_the_gpu(gpu):
    x = np.random.default_rng(0).normal(size=(22_000, 3))
    ours = opskit.fuse(lambda x: x.T @ x)(gpu.to_device(x))
    with opskit.options(engine="serial"):
        assert_same_bits(gpu.to_host(ours), opskit.fuse(lambda x: x.T @ x)(x))
