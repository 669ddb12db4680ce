"""Stages, as a schedule hands them to the back ends."""

import math
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opskit
from opskit.backends import execution
from opskit.backends.cpu import block_driver, compilation
from opskit.backends.cpu.reduction_units import UNITS_PER_THREAD, cut_for
from opskit.backends.cuda.reduction import plan_passes
from opskit.backends.execution import Execution
from opskit.ir.builder import Builder
from opskit.ir.loops import divide_up
from opskit.ir.reduction import extents_of, sides_of, walk_of
from opskit.kernels import errors
from opskit.runtime import disk_cache
from opskit.runtime.layouts import axis_order
from opskit.runtime.options import current
from opskit.runtime.plan_cache import plans
from opskit.runtime.reduction import identity_of
from opskit.runtime.stages import Access, Buffer, Fold, Role, Stage
from tests.support.oracle import assert_same_bits
from tests.support.values import LAYOUTS, ordinary, specials

DOUBLE, BOOL = np.dtype("d"), np.dtype(bool)


def first(builder, x, *_):
    return x, None


class Reductions:
    """Of the same arrays over the same axes. A fold is a name, and what gives term and mask."""

    def __init__(self, arrays, axes, *folds):
        self.memory, self.stages, self.results = list(arrays), [], []
        self.buffers = {at: self._buffer(x, Role.GIVEN) for at, x in enumerate(arrays)}
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        order = tuple(axis_order(arrays))
        reads = [Access(at, 0, np.broadcast_to(x, shape).strides) for at, x in enumerate(arrays)]
        for name, compute in folds:
            builder = Builder()
            term, mask = compute(
                builder, *(builder.load(*x) for x in enumerate(x.dtype for x in arrays))
            )
            builder.store(len(arrays), term)
            is_position = name.startswith("arg")
            kept = [1 if axis in axes else n for axis, n in enumerate(shape)]
            out = np.empty(kept, np.intp if is_position else term.dtype)
            initial = np.zeros((), term.dtype) if is_position else identity_of(name, term.dtype)
            self.results.append(at := len(self.memory))
            self.memory += None, initial
            self.buffers[at] = self._buffer(out, Role.RESULT)
            self.buffers[at + 1] = self._buffer(initial, Role.GIVEN)
            accesses = (*reads, Access(at, 0, out.strides), Access(at + 1))
            walk, fold = walk_of(shape, order, axes), Fold(name, axes, mask, order)
            self.stages.append(Stage(builder.finish(), shape, walk, accesses, 1, fold))
        options = current.get()
        self.execution = Execution(self.stages, self.buffers, options, options.engine == "cuda", {})

    @staticmethod
    def _buffer(x, role):
        return Buffer(x.dtype, x.shape, x.strides, False, role)

    def run(self):
        self.errors = self.execution.run(self.memory, None)
        return [self.memory[at] for at in self.results]


def positions(name, a, axes):
    last = np.moveaxis(a, sorted(axes), range(-len(axes), 0))
    found = getattr(last.reshape(*last.shape[: -len(axes)], -1), name)(-1)
    return np.expand_dims(found, axes)


@st.composite
def searches(draw):
    shapes = [(1,), (70_001,), (300, 7), (1, 900), (900, 1), (40, 1, 50), (3, 1100, 2), (70, 1300)]
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    shape = draw(st.sampled_from(shapes))
    values = draw(st.sampled_from([[0, 1, 2], [-np.inf], [np.inf], [1] * 500 + [np.nan, 2, 0]]))
    a = rng.choice(np.array(values, "d"), shape).transpose(draw(st.permutations(range(len(shape)))))
    axes = draw(st.sets(st.integers(0, a.ndim - 1), min_size=1).map(tuple))
    return draw(st.sampled_from([np.asarray, *LAYOUTS.values()]))(a), axes


@settings(max_examples=150)
@given(searches())
def test_the_first_extreme_or_nan_in_any_layout(target, case):
    a, axes = case
    found = Reductions([a], axes, ("argmin", first), ("argmax", first)).run()
    for name, ours in zip(("argmin", "argmax"), found, strict=True):
        assert np.array_equal(ours, positions(name, a, axes))


@settings(max_examples=12)
@given(searches())
def test_the_first_extreme_on_the_gpu(gpu, case):
    a, axes = case
    assert np.array_equal(
        Reductions([a], axes, ("argmax", first)).run()[0], positions("argmax", a, axes)
    )


@pytest.mark.parametrize("dtype", ["?", "b", "Q", "e", "f", "D", "M8[s]"])
def test_positions_in_other_dtypes(dtype, target, capfd):
    rng = np.random.default_rng(0)
    a = ordinary(dtype, 60 * 170, rng).reshape(60, 170)
    a[rng.integers(60, size=90), rng.integers(170, size=90)] = rng.choice(specials(dtype), 90)
    name = "argmin" if dtype in "bfD" else "argmax"
    assert np.array_equal(Reductions([a], (1,), (name, first)).run()[0], positions(name, a, (1,)))
    assert not capfd.readouterr().err  # where LLVM would complain of a hint that it cannot follow


def quotient(builder, x, y):
    """`x // y * y where x > 0`, in two steps."""
    whole = builder.call("floor_divide", DOUBLE, x, y)
    builder.step = 1
    mask = builder.call("greater", BOOL, x, builder.constant(0, DOUBLE))
    return builder.call("multiply", DOUBLE, whole, y), mask


def test_a_graph_is_reduced_as_its_values_would_be(every_target):
    x, y = np.linspace(-3, 70, 90)[:, None], np.linspace(0.01, 3, 1500)
    x[4] = 1e30  # beyond the quick form of the division
    (total,) = (sums := Reductions([x, y], (1,), ("add", quotient))).run()
    assert not sums.errors
    assert_same_bits(total[:, 0], opskit.add.reduce(np.where(x > 0, x // y * y, 0), 1))

    x[4], y[:] = 1e308, 1
    x[5], y[2] = -1, 0
    sums.run()
    assert list(sums.errors[0]) == [errors.DIVIDE, errors.INVALID, errors.OVERFLOW]


def square(builder, x):
    return builder.call("multiply", DOUBLE, x, x), None


@pytest.mark.parametrize("axes", [(0, 1), (0,)])
def test_reductions_of_one_array_share_a_loop_and_keep_their_bits_and_errors(axes, target):
    a = ordinary("d", 700 * 300, np.random.default_rng(0)).reshape(700, 300)
    joined = Reductions([a], axes, ("add", first), ("maximum", first), ("add", square))
    (launch,) = joined.execution.launches
    assert len(launch.plan.loops) == 1
    with np.errstate(over="ignore"):
        for a[5, 5] in (1, 1e200):
            apart = (opskit.add.reduce(a, axes), a.max(axes), opskit.add.reduce(a * a, axes))
            for ours, theirs in zip(joined.run(), apart, strict=True):
                assert_same_bits(ours.ravel(), np.ravel(theirs))
    assert joined.errors == {2: bytes([errors.OVERFLOW, 0])}


def test_a_new_length_writes_no_source_and_errors_compile_only_when_met(target):
    a = np.ones(90_000)
    with (
        patch.dict(plans, clear=True),
        patch.object(block_driver, "source_of", wraps=block_driver.source_of) as written,
    ):
        for size in (90_000, 555, 300, 70_001):
            assert Reductions([a[:size]], (0,), ("add", square)).run()[0] == size
        assert written.call_count == 1
        a[77] = np.nan
        assert np.isnan(Reductions([a], (0,), ("add", square)).run()[0])
        assert written.call_count == 2


def smooth(u):
    u[1:-1] += 0.1 * (u[2:] + u[:-2] - 2 * u[1:-1])
    return u


def centred(x):
    return x - x.max(axis=-1, keepdims=True)


RESIZED = {
    "strided": (lambda x: x[::2] * x[::2] + 1, ()),
    "a sum": (lambda x: (x * x).sum(), ()),
    "columns": (lambda x: x[:, 1:].sum(axis=0), (40,)),
    "rows": (centred, (70,)),
    "a sum beside a store": (lambda x: (y := x * x - 1) / 1 + y.sum(), ()),
    "columns beside a store": (lambda x: (y := x * x - 1) / 1 + y.sum(axis=0), (3,)),
    "in place": (smooth, (40,)),
}


@pytest.mark.parametrize("name", RESIZED)
def test_other_lengths_share_a_plan(name, target):
    (function, row), rng = RESIZED[name], np.random.default_rng(0)
    fused, rows = opskit.fuse(function), 2**17 // math.prod(row)
    with patch.object(execution, "group_stages", wraps=execution.group_stages) as planned:
        for turn, share in enumerate((1.1, 1.9, 1.4, 1.05, 1.95)):
            x = rng.integers(-99, 99, (int(share * rows), *row)).astype("d")  # whose sums are exact
            assert_same_bits(fused(x.copy()), function(x))
            if turn == 1:
                planned.reset_mock()
    assert not planned.called


@pytest.mark.parametrize("dtype", "BhfdD")
def test_a_row_and_a_column_beside_short_rows(dtype, target):
    def function(table, row, column):
        return (table + row) * column[:, None], (table * column[:, None] + row).sum(axis=0)

    fused, rng = opskit.fuse(function), np.random.default_rng(0)
    for width in (2, 3, 5, 9, 21, 33, 120):
        shapes = (70_000 // width, width), 2 * width, 70_000 // width
        table, row, column = (rng.integers(0, 9, shape).astype(dtype) for shape in shapes)
        for given_row in (row[:width], row[::-2]):
            arrays = table, given_row, column
            for ours, theirs in zip(fused(*arrays), function(*arrays), strict=True):
                assert_same_bits(ours, theirs)


@pytest.mark.parametrize(("dtype", "channels"), [("B", 3), ("f", 4), ("d", 2)])
def test_the_channels_of_an_image_are_read_where_they_lie(dtype, channels, target):
    def function(image, gain):
        return (image[..., 0] - image[..., -1]) * gain

    rng = np.random.default_rng(0)
    image = rng.integers(0, 99, (300, 401, channels)).astype(dtype)
    for view in (image, image[:, 3:]):
        for gain in (view[..., 0].copy(), view[:, :1, 0].copy(), view[0, :, 0].copy()):
            assert_same_bits(opskit.fuse(function)(view, gain), function(view, gain))
            (kernel,) = opskit.explain(opskit.fuse(function), view, gain).kernels
            assert f"{channels} * i" in kernel.source


def test_kernels_share_the_code_of_what_they_have_in_common(target):
    def parts(array, axes, compute):
        (launch,) = Reductions([array], axes, ("add", compute)).execution.launches
        return compilation.parts_of(launch.plan.describe()[-1], "parallel").keys()

    a = np.ones((700, 600))
    (own,) = parts(a, (1,), square) - parts(a, (1,), first)
    assert "product(v0, v0)" in own
    assert parts(a, (1,), square) == parts(a[:, ::2], (0, 1), square)


def test_compiling_together_leaves_nothing_to_compile(target):
    with patch.dict(plans, clear=True):
        sums = Reductions([np.ones((9, 600))[:, ::2]], (1,), ("add", square))
        execution.compile_together([sums.execution])
        assert sums.memory[1] is None
        with patch.object(disk_cache, "read", side_effect=AssertionError):
            assert (sums.run()[0] == 300).all()


@pytest.mark.parametrize("threads", [8, 64, 256])
@pytest.mark.parametrize("columns", [1, 3, 100, 512, 4096, 2**15])
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)], ids=str)
def test_many_threads_all_have_work_and_none_has_a_fiftieth_of_it(threads, columns, axes):
    shape = 2**25 // columns, columns
    extents = extents_of(shape, sides_of(shape, (0, 1), axes), 16)
    strip, run = cut_for(extents, 1024, threads, UNITS_PER_THREAD)
    trees, runs = extents.outer * divide_up(extents.inner, strip), divide_up(extents.length, run)
    assert trees * runs >= 2 * threads
    merged_by_one = runs * extents.lanes * strip
    assert merged_by_one <= math.prod(shape) / 50
    partials = trees * merged_by_one if runs > 1 else 0
    assert partials <= math.prod(shape) / 50


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("shape", [(66, 2000), (131, 1000), (175, 1500), (44, 3000)], ids=str)
def test_few_rows_are_shared_evenly(threads, shape):
    extents = extents_of(shape, sides_of(shape, (0, 1), (0,)), 16)
    strip, run = cut_for(extents, 2048, threads, UNITS_PER_THREAD)
    assert run >= extents.length and divide_up(extents.inner, strip) == threads


@pytest.mark.parametrize("size", [2**20, 2**24, 2**28])
def test_a_long_sum_takes_at_most_four_launches_on_the_gpu(size):
    assert len(plan_passes(extents_of((size,), ([], [0], []), 32))) <= 4
