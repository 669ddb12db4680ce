"""NumPy's calling convention, on one cheap operator and one with two results."""

import copy
import inspect
import pickle
import pydoc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opskit
from opskit.kernels.installed_numpy import RELEASE
from tests.support.oracle import assert_matches_numpy, assert_same_outcome, outcome, since_numpy
from tests.support.values import LAYOUTS

A = np.arange(1.0, 13.0).reshape(3, 4)
B = np.array([2.0, -3.0, 0.5, 7.0])
MASK = np.array([True, False, True, False])


def read_only(a):
    a.flags.writeable = False
    return a


CALLS = {
    "lists": lambda m: m.remainder([[7, 8], [9, 10]], [2, 3]),
    "python scalars": lambda m: m.remainder(7, 2.5),
    "0-d": lambda m: m.divmod(np.array(7.0), np.float64(2)),
    "0-d out": lambda m: m.remainder(7.0, 2.0, out=np.empty(())),
    "ellipsis": pytest.param(lambda m: m.remainder(7.0, 2.0, out=...), marks=since_numpy(2, 3)),
    "weak float": lambda m: m.remainder(A.astype("f4"), 0.1),
    "strong float": lambda m: m.remainder(A.astype("f4"), np.float64(0.1)),
    "weak overflow": lambda m: m.remainder(A.astype("f4"), 1e300),
    "weak integer out of range": lambda m: m.remainder(A.astype("u1"), 300),
    "python bool": lambda m: m.remainder(A, True),
    "empty": lambda m: m.remainder(np.empty((0, 4)), B),
    "positional out": lambda m: m.remainder(A, B, np.empty((3, 4))),
    "tuple out": lambda m: m.remainder(A, B, out=(np.empty((3, 4)),)),
    "larger out": lambda m: m.remainder(A, B, out=np.empty((2, 3, 4))),
    "one of two outs": lambda m: m.divmod(A, B, np.empty((3, 4))),
    "second of two outs": lambda m: m.divmod(A, B, out=(None, np.empty((3, 4), order="F"))),
    "cast out": lambda m: m.divide(A * 1e38, B, out=np.empty((3, 4), "f4")),
    "unsafe out": lambda m: m.divide(A, B, out=np.empty((3, 4), "i2"), casting="unsafe"),
    "complex to real": lambda m: m.divide(A + 1j, B, out=np.empty((3, 4)), casting="unsafe"),
    "where": lambda m: m.remainder(A, B * MASK, out=np.full((3, 4), -1.0), where=MASK),
    "where list": lambda m: m.remainder(A, B, out=np.zeros((3, 4)), where=[1, 0, 0, 1]),
    "where false": lambda m: m.remainder(A, B, out=np.zeros((3, 4)), where=False),
    "where casts every input": lambda m: m.remainder(
        np.where(MASK, A, 1e300), B, out=np.zeros((3, 4), "f4"), where=MASK, dtype="f4"
    ),
    "where casts the old out": lambda m: m.add(
        A.astype("f4"), 1, out=np.full((3, 4), 1e300), where=MASK
    ),
    "where into complex": lambda m: m.add(A, 1, out=np.zeros((3, 4), complex), where=MASK),
    "where hides a cast": lambda m: m.maximum(
        A.astype("f4"), 1, out=np.full((3, 4), 1e300), where=MASK
    ),
    "where without out": lambda m: m.remainder(A, B, where=MASK)[:, MASK],
    "where with out=None": lambda m: m.remainder(A, B, out=None, where=MASK)[:, MASK],
    "dtype": lambda m: m.remainder(A, B, dtype="f4"),
    "signature": lambda m: m.remainder(A, B, signature="ff->f"),
    "partial signature": lambda m: m.remainder(A, B, signature=(None, None, "f4")),
    "order F": lambda m: m.remainder(A, B, order="F"),
    "order C": lambda m: m.remainder(A.T, 2.0, order="C"),
    "order A": lambda m: m.remainder(A.T, A.T, order="A"),
    "order K": lambda m: m.remainder(np.ones((2, 3, 4)).transpose(1, 2, 0), 2.0),
    "equiv": lambda m: m.remainder(A, 2.0, casting="equiv"),
    "object": lambda m: m.remainder(A.astype(object), 5),
    "long double": lambda m: m.remainder(A.astype("g"), 5),
    "matrix": lambda m: m.remainder(A.view(np.matrix), B),
    "subok": lambda m: m.remainder(A.view(np.matrix), B, subok=False),
    "bad equiv": lambda m: m.remainder(A.astype("f4"), 2.0, casting="equiv"),
    "bad casting": lambda m: m.remainder(A, B.astype("f4"), casting="no"),
    "bad casting name": lambda m: m.remainder(A, B, casting="maybe"),
    "bad order": lambda m: m.remainder(A, B, order="Z"),
    "bad shapes": lambda m: m.remainder(A, A.T),
    "bad out shape": lambda m: m.remainder(A, B, out=np.empty(4)),
    "bad out type": lambda m: m.remainder(A, B, out=[0]),
    "bad out count": lambda m: m.divmod(A, B, out=np.empty((3, 4))),
    "bad where": lambda m: m.remainder(A, B, out=A.copy(), where=B),
    "bad keyword": lambda m: m.remainder(A, B, axis=0),
    "bad dtypes": lambda m: m.remainder(A + 1j, B),
    "out twice": lambda m: m.remainder(A, B, A.copy(), out=A.copy()),
    "read-only out": lambda m: m.remainder(A, B, out=read_only(A.copy())),
    "scalar out": lambda m: m.remainder(1.0, 2.0, 3.0),
    "empty order": lambda m: m.remainder(A, B, order=""),
    "huge int as a bool": lambda m: m.logical_and(A, 2**70),
    "deprecated third argument": lambda m: m.maximum(A, B, A.copy()),
    "too few": lambda m: m.remainder(A),
    "too many": lambda m: m.remainder(A, B, None, None),
    "ragged": lambda m: m.remainder([[1], [2, 3]], 2),
    "reduce": lambda m: m.remainder.reduce(A, axis=1),
    "accumulate": lambda m: m.divide.accumulate(B),
    "reduceat": lambda m: m.fmod.reduceat(B, [0, 2]),
    "outer": lambda m: m.remainder.outer(B, B),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_call_matches_numpy(call, target):
    for _ in ("planned", "remembered"):
        assert_same_outcome(outcome(call, opskit), outcome(call, np))


def test_out_itself_is_returned(engine):
    for out in (np.empty((3, 4)), np.ma.zeros((3, 4)), np.empty((3, 4))):
        assert opskit.remainder(A, B, out=out) is out


def test_a_remembered_call_still_refuses_a_read_only_output(engine):
    opskit.remainder(A, B, out=np.zeros((3, 4)))
    out = read_only(np.zeros((3, 4)))
    with pytest.raises(ValueError, match="output array is read-only"):
        opskit.remainder(A, B, out=out)
    assert not out.any()


def test_a_result_does_not_get_the_equal_dtype_of_an_earlier_call(target):
    tagged = np.dtype("l", metadata={"unit": "m"})
    for dtype in ("q", "l", tagged, "l", "q"):
        x = A.astype(dtype)
        for call in (lambda m, x=x: m.add(x, x), lambda m, x=x: m.astype(A, x.dtype)):
            ours, theirs = call(opskit).dtype, call(np).dtype
            assert (ours.type, ours.metadata) == (theirs.type, theirs.metadata)


def test_a_python_int_does_not_get_the_dtype_of_an_earlier_one(target):
    for number in (2**63, 5, 2**63, 2**70, 5):
        ours, theirs = opskit.negative(number), np.negative(number)
        assert (type(ours), ours) == (type(theirs), theirs)


def test_auto_takes_as_many_axes_as_numpy():
    x = np.arange(1.0, 301.0).reshape((1,) * 63 + (-1,))
    assert np.array_equal(opskit.remainder(x, 7.0), x % 7)


def test_masked_arrays_keep_their_mask_and_domain(target):
    a = np.ma.array([6.0, 9.0, 4.0], mask=[False, True, False])
    with np.errstate(all="ignore"):
        ours, theirs = (m.divide(a, np.array([2.0, 1.0, 0.0])) for m in (opskit, np))
    assert ours.tolist() == theirs.tolist() == [3.0, None, None]


def test_the_subclass_of_highest_priority_wraps(target):
    class Low(np.ndarray):
        __array_priority__ = 1

    class High(np.ndarray):
        __array_priority__ = 2

    assert_matches_numpy("divmod", A.view(Low), B.view(High))


def test_array_ufunc_takes_the_call_over(engine):
    class Duck:
        def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
            return ufunc, method, kwargs

    assert opskit.fmod(A, Duck(), casting="no") == (np.fmod, "__call__", {"casting": "no"})


def test_memory_mapped_operands(tmp_path, target):
    np.save(tmp_path / "a.npy", A)
    a = np.load(tmp_path / "a.npy", mmap_mode="r")
    assert_matches_numpy("remainder", a, B)
    out = np.memmap(tmp_path / "out", "f8", "w+", shape=A.shape)
    opskit.remainder(a, B, out=out).flush()
    assert np.array_equal(np.fromfile(tmp_path / "out"), (A % B).ravel())


@pytest.mark.parametrize("name", ["divide", "divmod", "nextafter", "mod"])
def test_an_operator_looks_like_its_ufunc(name):
    ours, theirs = getattr(opskit, name), getattr(np, name)
    for attribute in ("__name__", "nin", "nout", "nargs", "types", "ntypes", "identity"):
        assert getattr(ours, attribute) == getattr(theirs, attribute)
    if RELEASE >= (2, 4):
        assert inspect.signature(ours) == inspect.signature(theirs)
    assert "x1 : array_like" in pydoc.render_doc(ours)
    assert pickle.loads(pickle.dumps(ours)) is copy.deepcopy(ours) is ours


def test_an_ellipsis_stands_only_for_all_outputs(engine):
    assert_same_outcome(*(outcome(m.add.reduce, A, out=(...,)) for m in (opskit, np)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_where_in_any_layout(layout, every_target):
    a = np.arange(9000.0).reshape(90, 100)
    ours, theirs = (
        m.negative(a, out=LAYOUTS[layout](a + 0.5), where=a % 3 > 0) for m in (opskit, np)
    )
    assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("step", [1, 2])
def test_threads_with_disjoint_masks_lose_no_write(step):
    labels = np.random.default_rng(0).integers(8, size=2**20).astype("d")
    masks = [labels == k for k in range(8)]

    def paint(out, mask):
        with opskit.options(engine="serial"):
            opskit.negative(labels, out=out, where=mask)

    with ThreadPoolExecutor(4) as threads:
        for out in np.ones((10, step * labels.size))[:, ::step]:
            list(threads.map(paint, [out] * 8, masks))
            assert np.array_equal(out, -labels)
