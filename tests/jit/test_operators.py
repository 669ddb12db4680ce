"""A user's operator is one of opskit's, with its calling convention and its methods."""

import functools
import gc
import math
import pickle
import weakref

import cloudpickle
import dask.array as da
import numba
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import opskit
from tests.support.processes import finish, run, start


@opskit.vectorize
def add(a, b):
    """Not NumPy's."""
    return a - 2 * b


@opskit.vectorize(["int32(int32, int32)", "float32(float32, float32)", "float64(float64, float64)"])
def declared(a, b):
    return a - 2 * b


@opskit.vectorize(identity=-np.inf, reorderable=True)
def log_sum(a, b):
    return max(a, b) + math.log1p(math.exp(-abs(a - b)))


A, B = np.random.default_rng(0).uniform(-3, 3, (2, 40, 50))


def test_it_looks_like_an_operator():
    assert type(add) is type(opskit.add)
    assert (add.__name__, add.__doc__, add.nin, add.nout, add.nargs) == (
        "add",
        "Not NumPy's.",
        2,
        1,
        3,
    )
    assert (declared.types, log_sum.identity) == (["ii->i", "ff->f", "dd->d"], -np.inf)
    said = opskit.explain(add, A, B)
    assert (said.engine, said.loop) == ("serial", "add dd->d")
    assert "def attempt" in said.source


@pytest.mark.parametrize("op", [add, declared])
def test_calling_convention(op):
    single, whole = A.astype("f4"), "i4" if op is declared else "i8"
    assert_array_equal(op(single, 2.0), single - 4, strict=True)
    assert_array_equal(op(np.arange(3, dtype="i4"), 1), np.arange(-2, 1, dtype=whole), strict=True)
    assert_array_equal(op(single, single, dtype="f8"), -single.astype("f8"), strict=True)
    assert_array_equal(op(A.T[::-1].astype(">f8"), B[:, 0].tolist()), A.T[::-1] - 2 * B[:, 0])
    assert_array_equal(op(A, B, out=A.copy(), where=B > 0), np.where(B > 0, A - 2 * B, A))
    assert_array_equal(op.outer(A[0], B[0]), A[0][:, None] - 2 * B[0])
    assert op(np.ones(1, "q"), 1) == op(np.ones(1, "l"), 1) == -1
    assert type(op(1.0, 2.0)) is np.float64
    assert op(np.ma.array([1.0, 2.0], mask=[0, 1]), 1.0).tolist() == [-1, None]
    out = np.full(A.shape, 7)
    with pytest.raises(TypeError, match=f"Cannot cast ufunc '{op.__name__}' output"):
        op(A, B, out=out)
    assert (out == 7).all()
    with pytest.raises(ValueError, match="could not be broadcast"):
        op(A, B.T)
    with pytest.raises(OverflowError):
        op(np.ones(2, "i4"), 2**40 if op is declared else 2**63)
    for args, keywords in [
        ((A,), {}),
        ((A, "a"), {}),
        ((A, None), {}),
        ((A, B), {"axis": 0}),
        ((A, B), {"dtype": "i4"}),
    ]:
        with pytest.raises(TypeError):
            op(*args, **keywords)


def test_the_forms_of_a_signature():
    pair = numba.types.UniTuple(numba.int64, 2)
    for signature in (numba.float64(numba.int64), "f8(i8)", ["l->d"], ("double(int64)",)):
        op = opskit.vectorize(signature, target="parallel")(numba.njit(lambda n: n))
        assert_array_equal(op([1, 2]), np.array([1.0, 2.0]), strict=True)
    assert opskit.vectorize([pair(numba.int64)])(lambda n: divmod(n, 3))(7) == (2, 1)
    with pytest.raises(TypeError, match="not supported for the input types"):
        declared(1j, 1)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([math.exp], {}, "takes a Python function"),
        ([lambda: 1], {}, "a positional parameter"),
        ([["float64(float64[:])"]], {}, "must take and return numbers"),
        ([["f8(f8)", "f8(f8, f8)"]], {}, "differ"),
        ([], {"identity": "zero"}, "identity must be"),
        ([], {"reorderable": "no"}, "reorderable must be"),
    ],
)
def test_bad_arguments(arguments, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        opskit.vectorize(*arguments, **keywords)


@pytest.mark.parametrize("op", [add, declared])
def test_methods_go_in_order(op):
    model = np.frompyfunc(op.__wrapped__, 2, 1)
    assert opskit.explain(op.reduce, A).engine == "numpy"
    assert_array_equal(op.reduce(A, 1, initial=3), model.reduce(A, 1, initial=3))
    assert_array_equal(op.accumulate(A), model.accumulate(A.astype(object)))
    assert_array_equal(op.reduceat(A[0], [0, 7]), model.reduceat(A[0].astype(object), [0, 7]))
    assert_array_equal(
        op.reduce(np.arange(4, dtype="i4")),
        (np.int32 if op is declared else np.int64)(-12),
        strict=True,
    )
    counts = np.zeros(3, "i4")
    op.at(counts, [0, 0, 2], 1)
    assert counts.tolist() == [-4, 0, -2]
    with pytest.raises(ValueError, match="not reorderable"):
        op.reduce(A, None)
    with pytest.warns(RuntimeWarning, match="overflow"):
        op.reduce([1e308, 1e308])


def test_an_identity_alone_leaves_reduce_in_order():
    x = np.arange(1.0, 100_001)
    last = opskit.vectorize(identity=0)(lambda a, b: a if b == 0 else b)
    assert (last.reduce(x), last.reduce(x[:0]), last.reduce(x.reshape(10, -1), None)) == (
        10**5,
        0,
        10**5,
    )
    assert opskit.vectorize(identity=0)(lambda s, x: s + x * x).reduce(x) == (x * x).sum()


def test_the_gpu_refuses_to_reduce_in_order(gpu):
    with pytest.raises(TypeError, match=r"reduce cannot run on the GPU.*order"):
        add.reduce(gpu.to_device(A))


def test_reorderable_lets_reduce_reorder():
    assert opskit.explain(log_sum.reduce, A).engine != "numpy"
    with np.errstate(all="raise", under="ignore"):
        for axis in (0, 1, None):
            assert_allclose(log_sum.reduce(A, axis), np.logaddexp.reduce(A, axis), rtol=1e-14)
        assert_allclose(
            log_sum.reduce(A, 1, where=B > 0, initial=2),
            np.logaddexp.reduce(A, 1, where=B > 0, initial=2),
        )
    assert log_sum.reduce(A[0, :0]) == -np.inf
    assert_allclose(log_sum.reduce(A[0], initial=None), np.logaddexp.reduce(A[0]))


def test_reduce_has_the_same_bits_everywhere(every_target):
    result = log_sum.reduce(A, None)
    with opskit.options(engine="serial"):
        assert result == log_sum.reduce(A, None)


def test_reorderable_needs_no_identity():
    @opskit.vectorize(identity="reorderable")
    def divisor(a, b):
        while a != b:  # which a 0 would never leave
            a, b = abs(a - b), min(a, b)
        return a

    terms = np.random.default_rng(0).integers(1, 99, (3, 1001)) * 6
    assert opskit.explain(divisor.reduce, terms).engine != "numpy"
    assert (divisor.reduce(terms, None), divisor.reduce(terms[0], initial=4)) == (6, 2)
    with pytest.raises(ValueError, match="no identity"):
        divisor.reduce(terms[:0])


def test_an_infinite_identity_does_not_stop_integers():
    larger = opskit.vectorize(identity=-np.inf, reorderable=True)(lambda a, b: max(a, b))
    assert (larger(3, 4), larger.reduce([-5, -2, -9])) == (4, -2)


def affine(x, scale=2, shift=0.5, clip=None, *, order=1):
    y = (x * scale + shift) ** order
    return y if clip is None else min(y, clip)


def test_default_arguments():
    op, x = opskit.vectorize(affine), A.astype("f4")
    assert_array_equal(op(x), x * 2 + 0.5, strict=True)
    assert_array_equal(op(x, 3), x * 3 + 0.5, strict=True)
    assert_array_equal(op(x, 3, 1, 0.0), np.minimum(x * 3 + 1, 0), strict=True)
    assert_array_equal(op(x, clip=B, out=B.copy()), np.minimum(x * 2 + 0.5, B))
    assert_array_equal(op(x, order=2), (x * 2 + 0.5) ** 2)
    assert_array_equal(opskit.vectorize(lambda x: op(x, shift=1))(x), x * 2 + 1)
    assert_array_equal(opskit.fuse(lambda x: op(x + 1) * 2)(x), op(x + 1) * 2)
    assert opskit.explain(op, x).loop == "affine f->f"
    pd.testing.assert_series_equal(op(pd.Series(A[0])), pd.Series(A[0] * 2 + 0.5))
    lazy = cloudpickle.loads(cloudpickle.dumps(op(da.from_array(A, 25))))
    assert_array_equal(lazy.compute(), A * 2 + 0.5)
    typed = opskit.vectorize("f8(f8, i8, f8)")(affine)
    assert (typed(1), typed(1, shift=1)) == (2.5, 3)
    with pytest.raises(TypeError, match="no dtype for clip"):
        typed(1, clip=1)
    with pytest.raises(TypeError, match="missing a required argument: 'x'"):
        op(scale=x)


@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_dropped_operator_frees_its_closure(is_foreign):
    def use():
        table = np.arange(9.0)

        @opskit.vectorize(identity=0, reorderable=not is_foreign)
        def op(a, i, unused=None):
            return a + (table[: int(i)].sum() if is_foreign else table[int(i)])

        binary = opskit.vectorize(identity=0)(lambda a, i: op(a, i))
        op(B, 1), binary.reduce([1.0, 2]), binary.accumulate([1.0, 2])
        return weakref.ref(table)

    alive = use()
    gc.collect(), gc.collect()  # the first frees a compiled function, whose finalizer holds more
    assert alive() is None


def test_containers():
    expected, frame = A - 2 * B, pd.DataFrame(A)
    pd.testing.assert_frame_equal(add(frame, pd.DataFrame(B)), pd.DataFrame(expected))
    pd.testing.assert_series_equal(add(frame[0], 1.0), frame[0] - 2)
    assert_array_equal(add(type("Mine", (pd.Series,), {})(A[0]), 1.0), A[0] - 2)
    assert add.reduce(frame[0]) == functools.reduce(add.__wrapped__, A[:, 0])
    xr.testing.assert_equal(add(xr.DataArray(A), xr.DataArray(B)), xr.DataArray(expected))
    lazy = add(da.from_array(A, 25), B)
    assert isinstance(lazy, da.Array)
    assert_array_equal(lazy.compute(), expected)


def test_it_is_one_node_of_a_fused_function(target):
    @opskit.fuse(strict=True)
    def fused(a, b):
        return log_sum(a * 2, b) + add(a, 1)

    assert_array_equal(fused(A, B), fused.__wrapped__(A, B))
    assert len(opskit.explain(fused, A, B).kernels) == 1
    pd.testing.assert_series_equal(
        fused(pd.Series(A[0]), pd.Series(B[0])), pd.Series(fused(A[0], B[0]))
    )
    assert opskit.fuse(lambda a: log_sum.reduce(a * 2, None))(A) == log_sum.reduce(A * 2, None)


def test_only_translated_bodies_are_pure():
    noisy = opskit.vectorize(lambda x: x + np.random.normal())
    assert (opskit.add.is_pure, add.is_pure, declared.is_pure) == (True, True, True)
    assert not noisy.is_pure
    assert noisy(np.zeros(99)).std() > 0.5
    assert not noisy.is_pure


def test_numbas_code_calls_operators_on_scalars():
    @numba.njit(fastmath=True)
    def compiled(a):
        out = np.empty_like(a)
        for k in range(a.size):
            out[k] = opskit.divmod(add(opskit.sin(a[k]), opskit.special.erf(a[k])), 0.25)[1]
        return out, opskit.floor_divide(a.size, 0), opskit.power(2, a.size - 45)

    a = A[0] * 1e9
    out, quotient, power = compiled(a)
    assert_array_equal(out, add(opskit.sin(a), opskit.special.erf(a)) % 0.25)
    assert (quotient, power) == (0, 32)
    with pytest.raises(ValueError, match="negative integer powers"):
        compiled(a[:9])
    with pytest.raises(numba.TypingError, match="calls exp on 1 scalar"):
        numba.njit(lambda a: opskit.exp(a))(a)


def difference(a, b):
    return a - b


def test_pickles():
    assert pickle.loads(pickle.dumps(add)) is add
    made = opskit.vectorize(lambda a: a + 1)
    assert cloudpickle.loads(cloudpickle.dumps(made)) is made
    stored = pickle.dumps(opskit.vectorize(identity=0, reorderable=True)(difference))
    gc.collect()  # or its token would find it
    assert opskit.explain(pickle.loads(stored).reduce, A).engine != "numpy"


HERE = b"\x8c\x18tests.jit.test_operators\x94"
RESTORE = b"\x8c\x14opskit.jit.decorator\x94\x8c\x07restore\x94\x93\x94(" + HERE
RESTORE += b"\x8c\ndifference\x94\x93\x94"
# As version 0.2.0 wrote them.
STORED = [
    b"\x80\x04\x95$\x00\x00\x00\x00\x00\x00\x00" + HERE + b"\x8c\x03add\x94\x93\x94.",
    b"\x80\x04\x95x\x00\x00\x00\x00\x00\x00\x00" + RESTORE + b")N"
    b"\x8c 9886dc55335241a48fa8610bc52f0b02\x94t\x94R\x94.",
    b"\x80\x04\x95\x82\x00\x00\x00\x00\x00\x00\x00" + RESTORE + b"\x8c\x05ff->f\x94\x85\x94K\x00"
    b"\x8c 60659c7e9710418c9cd23d379fc93c9e\x94t\x94R\x94.",
    b"\x80\x04\x95\x85\x00\x00\x00\x00\x00\x00\x00" + RESTORE + b")\x8c\x0breorderable\x94"
    b"\x8c ca74fedb793849aa93346b29923114e1\x94t\x94R\x94.",
]


def test_stored_pickles_load():
    named, plain, typed, reorderable = map(pickle.loads, STORED)
    assert (named, plain(3, 1)) == (add, 2)
    assert (typed(3.0, np.float32(1)), typed.types, typed.identity) == (2, ["ff->f"], 0)
    assert opskit.explain(reorderable.reduce, A).engine != "numpy"


SCRIPT = """
import os, pickle, sys
import cloudpickle, numba, numpy as np, opskit
K, TABLE = {}, np.array([0.0, {}])

@numba.njit
def helper(x):
    return x * {}

@opskit.vectorize
def op(x):
    return helper(x) + K + TABLE[int(x)]

if os.path.exists(by_name := sys.argv[1] + ".plain"):  # from an earlier process
    assert pickle.load(open(by_name, "rb")) is op
pickle.dump(op, open(by_name, "wb"))
cloudpickle.dump(op, open(sys.argv[1], "wb"))
print(op(1.0))
"""


def test_an_edit_is_never_stale_and_main_reaches_a_worker(tmp_path):
    script, stored = tmp_path / "script.py", tmp_path / "op.pickle"
    for numbers in (1, 10, 100), (2, 10, 200), (2, 20, 200):
        script.write_text(SCRIPT.format(*numbers))
        assert float(finish(start(script, stored))) == sum(numbers)
    code = f"import pickle; op = pickle.load(open({str(stored)!r}, 'rb')); print(op, op(1.0))"
    assert run(code) == "<opskit ufunc 'op'> 222.0"
