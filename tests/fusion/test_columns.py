"""Arrays with a few columns or short rows, such as pixels and vectors: one loop, and no copies."""

import itertools

import numpy as np
import pytest

import opskit
from opskit.backends.cpu.pipeline import Pipeline
from opskit.trace import tree
from tests.support.fused import assert_fuses
from tests.support.interpreter import InterpretedPipeline

pytestmark = pytest.mark.filterwarnings("default::RuntimeWarning")
ROWS = 100_003


def uniform(dtype, *shapes):
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(1, 9, x).astype(dtype) for x in shapes]
    return lambda: [*map(np.copy, arrays)]


def loops_of(function, arguments, monkeypatch):
    loops, run = [], Pipeline.run
    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "run", lambda *x: loops.extend(x[0].loops) or run(*x))
        opskit.fuse(function)(*arguments)
    return loops


def rotated(x, cos, sin):
    a, b = x[..., :32], x[..., 32:]
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def interleaved(x):
    y = np.empty(2 * len(x), x.dtype)
    y[0::2], y[1::2] = x, -x
    return y


def framed(x, weight):
    y = np.empty((335, 303, 3))
    y[1:-1, 1:-1] = x * weight
    return y[1:-1, 1:-1]


def areas(a, b):
    sides = np.maximum(a[:, None] - b, 0)
    return sides[..., 0] * sides[..., 1]


IN_ONE_LOOP = {
    "a stack": (lambda p: np.stack([p[:, 1] * p[:, 0], p[:, 1], p[:, 0] / 3], 1), "f", (ROWS, 2)),
    "a wide stack": (lambda x: np.column_stack([x + k for k in range(11)]), "d", (ROWS,)),
    "a stack of bytes": (lambda x: np.dstack([x, x + 1, x * 2]), "B", (300, 301)),
    "odd and even": (interleaved, "D", (ROWS,)),
    "a cross product": (np.cross, "d", (ROWS, 3), (ROWS, 3)),
    "halves of rows": (rotated, "f", (50, 9, 64), (50, 1, 32), (50, 1, 32)),
    "columns of a value": (areas, "d", (300, 2), (400, 2)),
    "alpha": (lambda x, y: x[:, :3] * x[:, 3:] + y, "f", (ROWS, 4), (ROWS, 3)),
    "reversed channels": (lambda x: x[..., ::-1] * 2, "h", (333, 301, 3)),
    "a mirror image": (lambda x: x[:, ::-1] + 1, "f", (333, 301, 3)),
    "small matrices": (lambda x: x + x.transpose(0, 2, 1), "d", (ROWS, 3, 3)),
    "within a frame": (framed, "d", (333, 301, 3), (333, 301, 1)),
    "one column": (lambda x: x[:, 1] * 2, "B", (3 * ROWS, 3)),
    "short rows": (lambda x: x[:, 2:] - x[:, :-2] * x[:, :1], "f", (1000, 41)),
}


@pytest.mark.parametrize("name", IN_ONE_LOOP)
def test_one_loop_reads_and_writes_where_the_elements_lie(target, name, monkeypatch):
    function, *arrays = IN_ONE_LOOP[name]
    assert_fuses(function, arguments := uniform(*arrays), strict=True)
    assert [x.routines for x in loops_of(function, arguments(), monkeypatch)] == [{}]


@pytest.mark.parametrize("name", ["a stack", "a wide stack", "alpha", "small matrices"])
def test_an_error_in_the_last_column_is_reported(target, name):
    function, *arrays = IN_ONE_LOOP[name]

    def arguments():
        found = uniform(*arrays)()
        found[0][-1] = np.finfo(found[0].dtype).max
        return found

    assert_fuses(lambda *x: function(*x) * 4, arguments)
    assert_fuses(function, arguments)


@pytest.mark.parametrize("name", ["a stack", "odd and even", "a cross product", "halves of rows"])
def test_on_the_gpu(gpu, name):
    function, dtype, *shapes = IN_ONE_LOOP[name]
    assert_fuses(function, uniform(dtype, *((9, *x[1:]) for x in shapes)), strict=True)


def difference(x, weight):
    y = x * weight
    y[1:] -= x[:-1]
    return y


@pytest.mark.parametrize(
    "function",
    [
        difference,
        lambda x, weight: np.roll(x, 2, 0) * weight,
        lambda x, weight: np.pad(x[1:-1, ::-1], ((1, 1), (0, 0))) * weight,
        lambda x, weight: np.roll(x, (-5, 1), (0, 1)) * weight,
    ],
)
def test_the_columns_of_a_value_that_lies_in_pieces(interpreted, function):
    assert_fuses(function, uniform("d", (ROWS, 3), (ROWS, 1)), strict=True)


def test_columns_that_are_written_twice_or_read_keep_their_order(interpreted):
    def function(x, first, second, third):
        y = x * 2
        y[:, first] = x[:, :2] + 1
        y[:, second] = x[:, 2:4] + 2
        y[:, third] = y[:, first] + 3
        y[:, second] = x[:, 1:3]
        return y

    keys = slice(0, 2), slice(1, 3), slice(2, 4), slice(0, 4, 2), slice(1, 4, 2), slice(2, 0, -1)
    for chosen in itertools.product(keys, repeat=3):
        assert_fuses(function, lambda chosen=chosen: [*uniform("d", (5, 4))(), *chosen])


@pytest.mark.parametrize(
    "reading",
    [
        lambda f: f[:, 0] + f[:, 1] + f[:, 2] + f[:, 3],
        lambda f: f[:, 0] + f[:, 1] + f[:, 3] + f[:, 3],
        lambda f: f[:, 0::2] + f[:, 1::2],
        lambda f: f[:, 0::2] + f[:, 2::-2],
        lambda f: f[0:3:2] + f[1:4:2],
        lambda f: f[:2, :2] + f[2:, :2] + f[:2, 2:] + f[2:, 2:],
        lambda f: f[:2, :2] + f[2:, :2] + f[:2, 2:] + f[1:3, 2:],
        lambda f: f[::2, ::2] + f[1::2, ::2] + f[::2, 1::2] + f[1::2, 1::2],
    ],
)
def test_a_step_that_is_read_in_parts_reports_for_every_element(interpreted, reading):
    for at in np.ndindex(4, 4):
        x = np.ones((4, 4))
        x[at] = 1e308
        assert_fuses(lambda x: reading(x * 10 + 1), lambda x=x: [x])


@pytest.mark.parametrize("dtype", "BfD")
def test_small_planes_and_short_rows_are_copied(target, dtype):
    (base,) = uniform(dtype, (6, 50, 7, 40))()
    keys = np.s_[::2, :, :2, :3], np.s_[:, ::-1, :3, :33], np.s_[:, :2, :, 4:20], np.s_[..., :3, :1]
    for key, order in itertools.product(keys, [(0, 1, 2, 3), (0, 1, 3, 2), (2, 0, 1, 3)]):
        x = base[key].transpose(order)
        x = np.broadcast_to(x, [3 if n == 1 else n for n in x.shape])
        expected, out = np.zeros((2, *(n + 1 for n in x.shape)), dtype)
        np.add(x, 1, out=expected[1:, 1:, 1:, 1:])
        opskit.add(x, 1, out=out[1:, 1:, 1:, 1:])
        np.testing.assert_array_equal(out, expected)


def nearest(a, b):
    return ((a[:, None] - b) ** 2).sum(-1).min(1)


def fastest(v):
    return (v * v).sum(1).max()


def pull(x, points):
    x += x[:, :1] * points[:, 0] - points[:, 2]


def copies_of(function, arguments, monkeypatch):
    """The elements of each stage that gathers an input from a stride that is not 0."""
    sizes, run = [], Pipeline.run

    def noting(pipeline, *rest):
        for stage in pipeline.stages:
            inner = [k for k in stage.walk if stage.shape[k] > 1][-1]
            steps = (stage.accesses[x].strides[inner] for x in stage.graph.loads)
            sizes.extend([stage.size] * any(step > 8 for step in steps))
        return run(pipeline, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "run", noting)
        opskit.fuse(function)(*arguments)
    return sizes


@pytest.mark.parametrize(("function", "shape"), [(nearest, (700, 3)), (pull, (700, 500))])
def test_a_repeated_column_is_gathered_once(target, function, shape, monkeypatch):
    assert_fuses(function, arguments := uniform("d", shape, (500, 3)), strict=True)
    assert copies_of(function, arguments(), monkeypatch) == [500]


@pytest.mark.parametrize("held", [lambda b: b.astype(">f8"), lambda b: b[::-2], np.float32])
def test_repeated_columns_as_users_hold_them(target, held):
    for rows, points in (700, 500), (900, 410), (20, 16_000), (3, 4):
        a, b = uniform("d", (rows, 3), (points, 3))()
        assert_fuses(nearest, lambda a=a, b=b: [a, held(b)], strict=True)


def test_a_repeated_column_of_the_target_is_read_before_it_is_written(target):
    def function(x):
        x -= x[:, 3]
        x[1:] += x[:, -1] * 2

    assert_fuses(function, uniform("d", (400, 400)), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i][:, ::2] * 2,
        lambda x, i: np.flip(x[i], 1).copy(),
        lambda x, i: x[i][:, ::-1].argmax(1),
        lambda x, i: x.reshape(600, -1, 2)[i].sum(-1),
    ],
)
def test_strided_views_of_gathered_rows(target, function):
    rows = np.random.default_rng(0).integers(0, 600, 700)
    assert_fuses(function, lambda: [*uniform("d", (600, 1024))(), rows], strict=True)


def test_a_reduction_reads_columns_where_they_lie(target, monkeypatch):
    assert_fuses(fastest, arguments := uniform("d", (ROWS, 3)), strict=True)
    assert not any(x.routines for x in loops_of(fastest, arguments(), monkeypatch))


@pytest.mark.parametrize(
    ("function", "before", "after"),
    [
        (nearest, [(100, 3), (100, 3)], [(700, 3), (500, 3)]),
        (fastest, [(9000, 3)], [(ROWS, 3)]),
        (lambda x: (x * 2).max(1), [(3000, 100)], [(ROWS, 3)]),
        (lambda x: x[:, :3] * x[:, 3:], [(9000, 4)], [(ROWS, 4)]),
    ],
)
def test_a_plan_does_not_depend_on_earlier_sizes(interpreted, function, before, after, monkeypatch):
    def stages_after(*calls):
        tree.ROOT.edges.clear()
        for shapes in calls:
            found, run = [], InterpretedPipeline.run
            with monkeypatch.context() as patch:
                noting = lambda *x, found=found, run=run: found.extend(x[0].stages) or run(*x)  # noqa: E731
                patch.setattr(InterpretedPipeline, "run", noting)
                opskit.fuse(function)(*uniform("d", *shapes)())
        return [x.graph for x in found]

    assert stages_after(before, after) == stages_after(after) != stages_after(before)
