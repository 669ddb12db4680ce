"""A subclass of a container gets what it gets from NumPy, or from the plain function."""

import operator

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import opskit
from tests.support.oracle import assert_same_bits, outcome

da = pytest.importorskip("dask.array")


def _index(kind, values):
    return kind._simple_new(values)


def _dask(kind, values):
    x = da.from_array(values, len(values) // 2)
    return kind(x.dask, x.name, x.chunks, meta=x._meta)


MAKERS = {
    pd.Series: lambda kind, values: kind(values),
    pd.DataFrame: lambda kind, values: kind({"a": values}),
    pd.Index: _index,
    xr.DataArray: lambda kind, values: kind(values, dims="t"),
    xr.Dataset: lambda kind, values: kind({"a": ("t", values)}),
    xr.Variable: lambda kind, values: kind("t", values),
    da.Array: _dask,
}


def _wrapping(base, name):
    """Like most overrides, it does not expect NotImplemented from the library's method."""
    return {name: lambda self, *args: getattr(base, name)(self, *args) % 360}


def _own_ufuncs(base):
    def method(self, ufunc, *args, **keywords):
        result = base.__array_ufunc__(self, ufunc, *args, **keywords)
        return result % 7 if ufunc in (np.add, np.hypot, np.fmod) else result

    return {"__array_ufunc__": method}


OVERRIDES = {
    "nothing": lambda base: {},
    "operator": lambda base: _wrapping(base, "__add__"),
    "reflected": lambda base: _wrapping(base, "__radd__"),
    "ufunc": _own_ufuncs,
    "constructor": lambda base: {"_constructor": property(type)},
}
LARGE = 10_000


class Case:
    def __init__(self, base, override, size=LARGE):
        self.base, self.override = base, override
        self.kind = type("Angle", (base,), {"__slots__": (), **OVERRIDES[override](base)})
        self.values = 350 + np.arange(size) / size

    def angle(self):
        return MAKERS[self.base](self.kind, self.values.copy())

    def others(self):
        """A scalar, an array and an object of the library's own class."""
        array = self.values - 330
        column = array[:, None] if self.base is pd.DataFrame else array
        return 20.0, column, MAKERS[self.base](self.base, array.copy())


CASES = [
    (base, override)
    for base in MAKERS
    for override in OVERRIDES
    if override != "constructor" or base in (pd.Series, pd.DataFrame)
]


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0].__name__}-{case[1]}")
def case(request):
    return Case(*request.param)


def _values(x):
    x = x["a"] if isinstance(x, xr.Dataset) else x
    return x.compute(scheduler="sync") if isinstance(x, da.Array) else np.asarray(x)


def assert_same(ours, theirs, *args):
    ours, theirs = outcome(ours, *args), outcome(theirs, *args)
    assert (ours.error, ours.warnings) == (theirs.error, theirs.warnings)
    assert type(ours.result) is type(theirs.result)
    if theirs.error is None:
        assert_same_bits(_values(ours.result), _values(theirs.result))


def test_an_angle_wraps():
    angle = Case(pd.Series, "operator").angle()
    assert opskit.add(angle, 20)[0] == opskit.fuse(lambda x: x + 20)(angle)[0] == 10


@pytest.mark.parametrize("size", [4, LARGE])
def test_operators(case, size):
    case = Case(case.base, case.override, size)
    angle = case.angle()
    assert_same(opskit.exp, np.exp, angle)
    for other in case.others():
        for name in ("add", "fmod", "hypot"):
            assert_same(getattr(opskit, name), getattr(np, name), angle, other)
            assert_same(getattr(opskit, name), getattr(np, name), other, angle)


@pytest.mark.parametrize(
    "call",
    [
        lambda module, x, y: module.where(y > 20.5, x, y),
        lambda module, x, y: module.clip(x, 350.2, 350.7),
        lambda module, x, y: module.clip(y, x, 400),
        lambda module, x, y: module.round(x, 2),
        lambda module, x, y: module.astype(x, np.float32),
    ],
    ids=["where", "clip", "bound", "round", "astype"],
)
def test_functions(case, call):
    x, y = case.angle(), case.others()[1]
    assert_same(lambda: call(opskit, x, y), lambda: call(np, x, y))


def _with_global(source, angle):
    return eval(f"lambda x: {source}", {"np": np, "angle": angle})


@pytest.mark.parametrize("size", [4, LARGE])
def test_fused_arguments(case, size):
    case = Case(case.base, case.override, size)
    for other in case.others():
        for function in (operator.add, lambda x, y: np.fmod(x * 1, y) + y):
            assert_same(opskit.fuse(function), function, case.angle(), other)
            assert_same(opskit.fuse(function), function, other, case.angle())


@pytest.mark.parametrize(
    "source", ["angle + x * 2", "x * 2 + angle", "np.fmod(angle, x * 2)", "np.add(x * 2, angle)"]
)
def test_fused_globals(case, source, interpreted):
    function = _with_global(source, case.angle())
    for other in case.others()[1:]:
        assert_same(opskit.fuse(function), function, other)


def test_closures_defaults_and_inner_functions():
    case = Case(da.Array, "operator")
    angle = case.angle()
    for function in (
        lambda x: angle + x,
        lambda x, given=angle: given + x,
        lambda x, *, given=angle: given + x,
        _with_global("(lambda: angle + x)()", angle),
    ):
        assert_same(opskit.fuse(function), function, case.others()[2])


@pytest.mark.parametrize("base", [pd.Series, pd.DataFrame, xr.DataArray, xr.Dataset])
@pytest.mark.parametrize("override", ["nothing", "operator", "reflected"])
def test_a_subclass_that_turns_up_during_the_call(base, override, interpreted):
    case = Case(base, override)
    for function in (lambda x: case.angle() + x * 2, lambda x: x * 2 + case.angle()):
        for other in case.others()[1:]:
            assert_same(opskit.fuse(function), function, other)


def test_a_subclass_that_turns_up_is_aligned(interpreted):
    case = Case(pd.Series, "operator")
    shifted = pd.Series(case.values, np.arange(LARGE)[::-1] + 3)

    def function(x):
        return case.angle() + x * 2

    assert_same(opskit.fuse(function), function, shifted)


def test_columns_of_a_subclass():
    case = Case(pd.Series, "operator")

    class Headings(pd.DataFrame):
        _constructor_sliced = case.kind

    for function in (lambda table: table["a"] + 20, lambda table: table.a + table.a):
        assert_same(opskit.fuse(function), function, Headings({"a": case.values}))


def test_a_subclass_inside_a_data_array():
    x = xr.DataArray(Case(da.Array, "ufunc").angle())
    assert_same(opskit.fmod, np.fmod, x, 20.0)
    assert_same(opskit.fuse(np.fmod), np.fmod, x, 20.0)
    assert opskit.explain(opskit.fmod, x, 20.0).engine == "numpy"


def test_explain_names_the_subclass(case):
    angle, other = case.angle(), case.others()[2]
    for function in (opskit.hypot, opskit.fuse(np.hypot)):
        for args in ((angle, other), (20.0, angle)):
            said = opskit.explain(function, *args)
            assert said.engine == "numpy" and "Angle" in said.reason
        assert opskit.explain(function, other, angle).engine == "numpy"


def test_a_global_that_overrides_no_operator_leaves_the_rest_fused(interpreted):
    case = Case(pd.Series, "constructor")
    function = _with_global("x * angle.max() + 1", case.angle())
    assert len(opskit.explain(opskit.fuse(function), case.values).kernels) == 1


@pytest.mark.parametrize(
    "x", [pd.RangeIndex(1, 99), xr.IndexVariable("t", np.arange(1, 99))], ids=["pandas", "xarray"]
)
def test_a_library_s_own_subclasses_run_kernels(x):
    with opskit.options(zero_division="raise"), pytest.raises(ZeroDivisionError):
        opskit.fmod(x, 0)


def test_accelerate_gives_a_subclass_opskit_s_bits():
    case = Case(pd.Series, "constructor")
    with opskit.accelerate():
        result = opskit.exp(case.angle())
    assert type(result) is case.kind
    assert_same_bits(result.to_numpy(), opskit.exp(case.values))
