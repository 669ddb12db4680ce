"""pandas, xarray and Dask objects in operators and fused functions."""

import copy
import operator
import pickle
import sys
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import opskit
from opskit.backends.cpu.pipeline import Pipeline
from opskit.runtime.elementwise import Plan
from tests.support.oracle import assert_same_bits, outcome

dask, da, pint = map(pytest.importorskip, ("dask", "dask.array", "pint"))

N = 40_000
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, N)) * [[100], [3]]
I, J = RNG.integers(-99, 99, N), RNG.integers(1, 9, N)  # noqa: E741


@pytest.fixture
def kernels(monkeypatch):
    """Each plan that runs, of an operator or of a fused function."""
    ran = []
    for kind in (Plan, Pipeline):

        def run(plan, *args, run=kind.run):
            ran.extend([plan] * bool(getattr(plan, "size", 1)))
            return run(plan, *args)

        monkeypatch.setattr(kind, "run", run)
    return ran


def assert_identical(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_identical(*pair)
    elif isinstance(theirs, pd.Series | pd.DataFrame):
        kind = "series" if theirs.ndim == 1 else "frame"
        getattr(pd.testing, f"assert_{kind}_equal")(ours, theirs, check_exact=True)
        assert ours.attrs == theirs.attrs
    elif isinstance(theirs, xr.DataArray | xr.Dataset):
        xr.testing.assert_identical(ours, theirs)
    elif isinstance(theirs, pint.Quantity):
        assert ours.units == theirs.units
        assert_same_bits(ours.magnitude, theirs.magnitude)
    elif isinstance(theirs, da.Array):
        assert (ours.dtype, ours.chunks) == (theirs.dtype, theirs.chunks)
        assert_same_bits(ours.compute(), theirs.compute())
    else:
        assert_same_bits(ours, theirs)


def assert_same_calls(ours, theirs, make):
    ours, theirs = (outcome(function, *make()) for function in (ours, theirs))
    assert (ours.error or [None])[0] is (theirs.error or [None])[0]
    assert ours.warnings == theirs.warnings
    if theirs.error is None:
        assert_identical(ours.result, theirs.result)


def series(values, name="x", start=0):
    made = pd.Series(values, pd.RangeIndex(start, start + N, name="row"), name=name, copy=True)
    made.attrs["unit"] = "m"
    return made


def frame(values):
    return pd.DataFrame(values.reshape(-1, 2), columns=["a", "b"], copy=True)


def grid(values, name="x", start=0):
    labels = {"t": ("t", np.arange(start, start + 200), {"unit": "s"})}
    return xr.DataArray(values.reshape(200, -1).copy(), labels, ("t", "s"), name, {"unit": "m"})


def lazy(values, chunks=N // 2):
    return da.from_array(values, chunks)


BY_KERNEL = {
    "series": lambda: (series(X), series(Y)),
    "two names": lambda: (series(X), series(Y, "y")),
    "scalar": lambda: (series(X), 2.5),
    "array first": lambda: (X, series(Y)),
    "unaligned": lambda: (series(X), series(Y, start=7)),
    "integers": lambda: (series(I), series(J)),
    "integer zero divisor": lambda: (series(I), series(J - 1)),
    "float zero divisor": lambda: (series(X), series(J - 1.0)),
    "frames": lambda: (frame(X), frame(Y)),
    "grids": lambda: (grid(X), grid(Y, "y")),
    "inner join": lambda: (grid(X), grid(Y, start=9)),
    "by name": lambda: (grid(X).T, grid(Y)[:, 0]),
    "dataset": lambda: (grid(X).to_dataset(), 2.5),
    "dask": lambda: (lazy(X), lazy(Y)),
    "dask broadcast": lambda: (lazy(X.reshape(-1, 4), (5000, 4)), Y[:4]),
    "dask scalar": lambda: (2.5, lazy(X.astype("f4"))),
    "grid of chunks": lambda: (grid(X).chunk(t=100), grid(Y)),
}
BY_LIBRARY = {
    "nullable": lambda: (series(I).astype("Int64").shift(), series(J - 1)),
    "arrow": lambda: (series(X).astype("float64[pyarrow]"), 2.5),
    "NumPy scalar": lambda: (series(X.astype("f4")), np.float64(0.1)),
    "frame and series": lambda: (frame(X), pd.Series({"b": 2.0, "a": 3.0})),
    "mixed frame": lambda: (pd.DataFrame({"a": X, "b": I}), 7),
    "short": lambda: (series(I)[:5], 0),
    "wrong length": lambda: (series(X), Y[:5]),
    "quantities": lambda: (pint.Quantity(X.copy(), "m"), pint.Quantity(Y, "cm")),
}


@pytest.mark.parametrize("name", ["fmod", "remainder", "divmod"])
@pytest.mark.parametrize("case", BY_KERNEL | BY_LIBRARY)
def test_an_operator_answers_as_numpy_does(name, case, kernels):
    assert_same_calls(getattr(opskit, name), getattr(np, name), (BY_KERNEL | BY_LIBRARY)[case])
    assert kernels or case in BY_LIBRARY or (case, name) == ("frames", "divmod")


class Tagged(pd.Series):
    @property
    def _constructor(self):
        return Tagged


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("less", BY_KERNEL["unaligned"]),
        ("equal", lambda: (frame(X), frame(Y).rename(columns={"a": "c"}))),
        ("bitwise_or", lambda: (series(I), series(J, start=7))),
        ("fmod", lambda: (series(X), Tagged(Y))),
    ],
)
def test_pandas_decides_on_joins_and_subclasses(name, make):
    assert_same_calls(getattr(opskit, name), getattr(np, name), make)


@pytest.mark.parametrize(
    ("case", "function"),
    [
        ("series", lambda x, y: pd.concat([x * 2, y])),
        ("frames", lambda x, y: pd.merge(x * 2, y, left_index=True, right_index=True)),
        ("grids", lambda x, y: xr.concat([x * 2, y], "new")),
        ("grids", lambda x, y: xr.where(x > 0, x * 2, y)),
        ("dask", lambda x, y: dask.compute(x * 2, y)),
    ],
)
def test_a_library_takes_tracers(case, function, interpreted):
    assert_same_calls(opskit.fuse(function), function, BY_KERNEL[case])


def into_a_total(x, y):
    total = copy.deepcopy(copy.copy(x))
    total += x * y
    return total


def changes_an_untraced_operand(x, y):
    weights = copy.deepcopy(y)
    before = weights * x + (x - weights)
    weights[:] = 0
    return before


def writes_through_the_values(x, y):
    values = x.values
    before = x * y
    values[:] = 0
    return before


@pytest.mark.parametrize(
    ("case", "function"),
    [
        *product(
            ["series", "frames", "grids", "dask"], [into_a_total, changes_an_untraced_operand]
        ),
        ("grids", writes_through_the_values),
    ],
)
def test_real_objects_beside_tracers(case, function, interpreted):
    assert_same_calls(opskit.fuse(function), function, BY_KERNEL[case])


def test_a_real_frame_takes_a_traced_array(interpreted):
    table = frame(X)
    for function in (lambda y: table + y * 2, lambda y: table < y[0] * 2):
        assert_same_calls(opskit.fuse(function), function, lambda: [Y.reshape(-1, 2)])


def test_a_scalar_that_overflows_warns_only_if_pandas_does():
    def make():
        return series(X.astype("f4")), 1e300

    assert_same_calls(opskit.multiply, np.multiply, make)
    assert_same_calls(opskit.fuse(operator.mul), operator.mul, make)


def test_a_step_that_takes_in_a_dask_array_can_be_pickled():
    result = opskit.fuse(lambda x: np.remainder(x.astype(int), lazy(J)))(X)
    assert_same_bits(pickle.loads(pickle.dumps(result)).compute(), X.astype(int) % J)


def formula(x, y):
    return (2 * x + y) % 7 - np.sqrt(abs(x * y))


def with_methods(x, y):
    z = x * y
    return (z - z.max()) * 2, (z > 0) & (x < y)


def with_mutation(x, y):
    before = x + y
    x *= 2
    return before, x, np.where(before > 0, x, y)


@pytest.mark.parametrize("function", [formula, with_methods, with_mutation, operator.floordiv])
@pytest.mark.parametrize("case", BY_KERNEL | BY_LIBRARY)
def test_a_fused_function_answers_as_the_plain_one(function, case):
    def make():
        return [x.copy() if type(x) is np.ndarray else x for x in (BY_KERNEL | BY_LIBRARY)[case]()]

    assert_same_calls(opskit.fuse(function), function, make)


@pytest.mark.parametrize(
    ("case", "count"),
    [("series", 1), ("frames", 1), ("by name", 1), ("dask", 2), ("grid of chunks", 2)],
)
def test_a_formula_is_one_kernel_a_chunk(case, count, kernels):
    with opskit.options(engine="serial"):  # the chunks are small
        result = opskit.fuse(formula)(*BY_KERNEL[case]())
    assert len(kernels) == (count == 1)
    np.asarray(result)
    assert len(kernels) == count


def test_columns_of_a_table_fuse(kernels):
    def total(table):
        assert isinstance(table, pd.DataFrame)
        table["total"] = table["price"] * table.amount + 1
        return table

    ours, theirs = (
        function(pd.DataFrame({"price": X, "amount": J, "label": "a"}))
        for function in (opskit.fuse(total), total)
    )
    assert_identical(ours, theirs)
    assert len(kernels) == 1


@pytest.mark.parametrize("case", ["series", "grids", "grid of chunks"])
def test_explain_looks_inside(case):
    assert opskit.explain(opskit.fmod, *BY_KERNEL[case]()).loop == "fmod dd->d"


def test_graph_breaks_are_explained_and_can_be_refused():
    found = opskit.explain(opskit.fuse(with_methods), series(X), series(Y))
    assert [each.cause for each in found.breaks] == ["max needs the real object"]
    with pytest.raises(opskit.FusionError, match="max needs the real object"):
        opskit.fuse(with_methods, strict=True)(series(X), series(Y))


def test_options_travel_with_tasks_which_take_one_thread(kernels):
    with opskit.options(zero_division="raise"):
        failing = opskit.fmod(lazy(I), 0)
    with pytest.raises(ZeroDivisionError):
        failing.compute()
    assert {plan.options.thread_limit for plan in kernels} == {1}


def test_special_functions_of_dask_arrays_need_no_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.special", None)
    assert_same_bits(opskit.special.expit(lazy(Y)).compute(), opskit.special.expit(Y))


def test_explain_takes_chunks_of_unknown_size():
    x = lazy(X)
    assert opskit.explain(opskit.fmod, x[x > 0], 2.5).loop == "fmod dd->d"


def test_tracers_that_are_kept_become_real():
    kept = {}

    def keep(x):
        kept["twice"] = 2 * x
        return SimpleNamespace(more=x + 1)

    assert type(opskit.fuse(keep)(series(X)).more) is type(kept["twice"]) is pd.Series


@pytest.mark.parametrize(("case", "library"), [("series", "pandas"), ("dask", "dask")])
def test_explain_claims_no_kernel_for_a_statistic_that_the_library_runs(case, library):
    said = opskit.explain(opskit.sum, BY_KERNEL[case]()[0])
    assert said.engine == "numpy" and library in said.reason


def test_a_step_that_raises_does_so_in_its_turn():
    def function(a, b, out):
        try:
            return a**b
        except ValueError:
            out.append(a + 1)
        with np.errstate(all="raise"):
            out.append(np.log(a * 0))

    a, out = pd.Series(J), []
    with pytest.raises(FloatingPointError):
        opskit.fuse(function)(a, -a, out)
    assert [type(x) for x in out] == [pd.Series]


def test_a_label_sees_a_pending_write():
    def function(values, series):
        values += 1
        return series["1"]

    values = np.zeros(N)
    series = pd.Series(values, index=[*map(str, range(N))], copy=False)
    assert opskit.fuse(function)(values, series) == 1
