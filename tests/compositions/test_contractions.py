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
    "a Gram matrix": (lambda a, b: (a.T @ b, np.einsum("ni,nj", a, b)), (N, 2), (N, 3)),
    "a wide matrix and a vector": (np.matmul, (100, 90), (90,)),
    "wide": (np.matmul, (100, 100), (100, 100)),
    "unequal": (np.dot, (N, 3), (4,)),
    "no broadcasting in the sum": (np.matmul, (N, 3), (1,)),
    "a broadcast stack": (np.matmul, (N, 3, 3), (1, 3, 1)),
    "a scalar": (lambda a, b: (np.dot(a, 2), np.dot(a, b[0])), (N,), (1,)),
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


@pytest.mark.parametrize("size", [100, N])
def test_the_bits_do_not_depend_on_who_runs_it(size, request):
    a, b = np.random.default_rng(0).normal(size=(2, size))
    expected = opskit.sum(a * b) if size == N else a @ b
    for engine in ("auto", "serial", "parallel"):
        with opskit.options(engine=engine):
            assert_same_bits(opskit.fuse(lambda a, b: (a * 1) @ b)(a, b), expected)
    request.getfixturevalue("one_by_one")
    assert_same_bits(opskit.fuse(lambda a, b: (a * 1) @ b)(a, b), expected)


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
        return np.einsum("ij,ij->i", u, x), u @ w, np.vstack([x, u])

    x, w = whole_numbers([(40, 3), (3,)])
    ours = opskit.fuse(function)(gpu.to_device(x), gpu.to_device(w))
    for our, their in zip(ours, function(x, w), strict=True):
        assert_same_bits(gpu.to_host(our), their)
