"""NumPy's helpers within a fused function: the same bits, dtypes, memory order and errors."""

import itertools

import numpy as np
import pytest

import opskit
from tests.compositions.test_statistics import LAYOUTS
from tests.support.oracle import assert_same_outcome, outcome

# Each takes two arrays of shape (4, 5, 6).
COVERED = {
    "roll": lambda a, b: np.roll(a, 1, 0) + np.roll(b, -7, axis=-1),
    "roll on two axes": lambda a, b: np.roll(a, (1, 2, 3), (0, 2, 0)),
    "roll flat": lambda a, b: np.roll(a, 7),
    "diff": lambda a, b: np.diff(a),
    "diff twice": lambda a, b: np.diff(a, 2, axis=0),
    "diff with edges": lambda a, b: np.diff(a, axis=1, prepend=0, append=b[:, :2]),
    "gradient": lambda a, b: np.gradient(a),
    "gradient with spacing": lambda a, b: np.gradient(a, 0.3, axis=1),
    "gradient of order 2": lambda a, b: np.gradient(
        a, 3, np.float32(0.1), axis=(2, 0), edge_order=2
    ),
    "outer": lambda a, b: np.outer(a, b[0]),
    "ufunc.outer": lambda a, b: np.subtract.outer(a[0], b[1]),
    "cross": lambda a, b: (np.cross(a[..., :3], b[0, :, 3:]), np.cross(a[0, 0, :3], b[1, 1, ::2])),
    "take_along_axis": lambda a, b: (
        np.take_along_axis(a, (b > 0) * -2, 1),
        np.take_along_axis(a, (b[:, :1, :1] > 0) * 3, axis=-1),
    ),
    "triangles": lambda a, b: (np.tril(a), np.triu(a, 2), np.tril(a[0], -1), np.triu(a.T, k=-9)),
    "select": lambda a, b: np.select([a > 0, b[0] > 0], [a, 2], b),
    "select with scalars": lambda a, b: np.select([a > 0, b > 0], [1.5, np.int8(2)]),
    "nan_to_num": lambda a, b: np.nan_to_num(a / b),
    "nan_to_num with values": lambda a, b: np.nan_to_num(a / b, nan=1, posinf=0.1, neginf=-7),
    "isclose": lambda a, b: np.isclose(a, b, 0.5, 0.25),
    "isclose with NaNs": lambda a, b: np.isclose(a / b, b / a, equal_nan=True),
    "isclose to a scalar": lambda a, b: np.isclose(a, 1),
    "polyval": lambda a, b: np.polyval([0.1, 2, -3], a),
    "norm": lambda a, b: np.linalg.norm(a, axis=1),
    "norm of matrices": lambda a, b: np.linalg.norm(a, "fro", (0, 2), keepdims=True),
    "other norms": lambda a, b: (np.linalg.norm(a, 1, 0), np.linalg.norm(a, np.inf, -1)),
    "linspace": lambda a, b: a * np.linspace(0.1, 7, 6),
    "open linspace": lambda a, b: a * np.linspace(-3, 0.7, 6, endpoint=False, dtype="f"),
    "meshgrid": lambda a, b: np.meshgrid(a[0, 0], b[0, :, 0]),
    "meshgrid of three": lambda a, b: np.meshgrid(a[0, 0], b[0], a[:, 0, 0], indexing="ij"),
    "concatenate": lambda a, b: np.concatenate([a, b[:2] * 0.5, a]),
    "concatenate columns": lambda a, b: np.concatenate((a * a, b), axis=-1),
    "stack": lambda a, b: np.stack([a * b, b]),
    "stack last": lambda a, b: np.stack([a * b, b], -1),
    "hstack": lambda a, b: (np.hstack([a, b[:, 1:]]), np.hstack((a[0, 0], b[1, 1]))),
    "vstack": lambda a, b: (np.vstack([a, b]), np.vstack([a[0], b[1, 1]])),
    "dstack": lambda a, b: (np.dstack([a, b[..., 0]]), np.dstack([a[0, 0], b[1, 1]])),
    "column_stack": lambda a, b: np.column_stack([a[0, :, 0], b[0], a[1, :, 1]]),
    "asarray with defaults": lambda a, b: np.asanyarray(a + b, order=None, dtype=None) * 2,
    "array of arrays": lambda a, b: (np.array([a, b * 0.5]), np.asarray([(a, b), [b, a]])),
    "array of one": lambda a, b: (np.array(a), np.array(a.T, complex), np.ascontiguousarray(a.T)),
    "split": lambda a, b: (*np.split(a, 3, -1), *np.split(a, [1, 3], axis=1), *np.hsplit(a, 5)),
    "array_split": lambda a, b: (*np.array_split(a, 3, 1),),
    "tile": lambda a, b: (np.tile(a, 2), np.tile(a, (3, 1, 2, 1)), np.tile(a[0, 0], (2, 3))),
    "repeat": lambda a, b: (np.repeat(a, 3), a.repeat(2, axis=1), np.repeat(a, 1, -1)),
    "pad": lambda a, b: (np.pad(a, 1), np.pad(a, ((0, 2), (1, 0), (3, 1)), constant_values=1.5)),
    "pad with the edge": lambda a, b: np.pad(a, (2, 1), "edge") * 2,
    "pad around": lambda a, b: np.pad(a, [(1, 2), (0, 0), (3, 0)], mode="wrap") * 2,
    "pad with a mirror": lambda a, b: (np.pad(a, 2, "reflect"), np.pad(a, (1, 3), "symmetric")),
    "rolls in place": lambda a, b: (
        np.roll(a, (1, -2), (0, 2)) - np.roll(a[::-1], 2, 1)[:, ::-1] * b
    ),
    "ghost cells": lambda a, b: np.diff(np.concatenate([a[-1:], a, a[:1]]), 2, 0),
    "rows": lambda a, b: tuple([x * y for x in a for y in (b[0], 2)]),
}
OTHERS = {
    "roll by nothing": lambda a, b: np.roll(a, 4, 0),
    "roll on a wrong axis": lambda a, b: np.roll(a, 1, 3),
    "roll by too many": lambda a, b: np.roll(a, (1, 2), (0, 1, 2)),
    "diff of order 0": lambda a, b: np.diff(a, 0),
    "diff with a wrong edge": lambda a, b: np.diff(a, prepend=b[0]),
    "gradient at points": lambda a, b: np.gradient(a, [0, 1, 3, 7], axis=0),
    "gradient of too few": lambda a, b: np.gradient(a[:1]),
    "outer into an output": lambda a, b: np.outer(a[0, 0], b[0, 0], np.empty((6, 6))),
    "outer of one operand": lambda a, b: np.negative.outer(a, b),
    "cross along an axis": lambda a, b: np.cross(a[:3], b[1:], axis=0),
    "cross of too many": lambda a, b: np.cross(a, b),
    "take_along_axis by floats": lambda a, b: np.take_along_axis(a, b, 0),
    "take_along_axis beyond it": lambda a, b: np.take_along_axis(a, (b > 0) * 4, 0),
    "take_along_axis flat": lambda a, b: np.take_along_axis(a, (b[0, 0] > 0) * 4, None),
    "triangle by an unsigned k": lambda a, b: np.tril(a, np.uint8(1)),
    "triangle of a vector": lambda a, b: np.tril(a[0, 0]),
    "select by numbers": lambda a, b: np.select([a], [b]),
    "select a large scalar": lambda a, b: np.select([a > 0], [1e300], a),
    "select among too many": lambda a, b: np.select([a > 0], [a, b]),
    "nan_to_num in place": lambda a, b: np.nan_to_num(a / b, copy=False),
    "isclose to no end": lambda a, b: np.isclose(a, b, atol=np.inf),
    "isclose of other shapes": lambda a, b: np.isclose(a, b.T),
    "polyval of a matrix": lambda a, b: np.polyval(b[0], a),
    "norm of singular values": lambda a, b: np.linalg.norm(a, 2, (0, 1)),
    "norm of a wrong order": lambda a, b: np.linalg.norm(a, "fro", 0),
    "linspace with no step": lambda a, b: a * np.linspace(1, 1, 6),
    "linspace of integers": lambda a, b: a * np.linspace(-3, 9, 6, dtype=int),
    "linspace of float32": lambda a, b: a * np.linspace(np.float32(0.1), 1, 6),
    "sparse meshgrid": lambda a, b: np.meshgrid(a[0, 0], b[0, 0], sparse=True),
    "concatenate flat": lambda a, b: np.concatenate([a * b, b], None),
    "concatenate other shapes": lambda a, b: np.concatenate([a * b, b.T]),
    "asarray in an order": lambda a, b: np.asarray(a + b, order="F"),
    "array of other shapes": lambda a, b: np.array([a, b[1:]]),
    "array that is rounded": lambda a, b: np.array([a, b], int),
    "split unevenly": lambda a, b: np.split(a, 3),
    "tile by nothing": lambda a, b: (np.tile(a, 0), np.tile(a, -1)),
    "repeat by counts": lambda a, b: np.repeat(a, [1, 2, 0, 1], 0),
    "pad widely": lambda a, b: (
        np.pad(a, 9, "wrap"),
        np.pad(a, 4, "reflect"),
        np.pad(a, 0, "edge"),
    ),
    "pad otherwise": lambda a, b: np.pad(a, 1, "reflect", reflect_type="odd"),
    "pad with too much": lambda a, b: np.pad(a, 1, constant_values=1000),
    "pad negatively": lambda a, b: np.pad(a, (1, -1)),
    "pad with wrong widths": lambda a, b: np.pad(a, [(1, 1), (2, 2)]),
    "stack other shapes": lambda a, b: np.stack([a * b, b[1:]]),
}


def arguments(code, arrange=LAYOUTS[0]):
    """Halves of whole numbers, whose sums are exact in any order."""
    a = np.random.default_rng(0).integers(-4, 5, (2, 4, 5, 6)) / 2
    return [arrange(x.astype(code)) for x in a]


@pytest.mark.parametrize("name", COVERED | OTHERS)
def test_it_is_numpys(interpreted, name):
    function = (COVERED | OTHERS)[name]

    def of_computed_values(a, b):
        return function(a * a, b * a)

    for code, arrange, plain in itertools.product(
        "dfeqb?", LAYOUTS, (function, of_computed_values)
    ):
        given = arguments(code, arrange)
        assert_same_outcome(outcome(opskit.fuse(plain), *given), outcome(plain, *given))


@pytest.mark.parametrize("name", COVERED)
def test_it_is_no_graph_break(interpreted, name):
    with np.errstate(all="ignore"):
        said = opskit.explain(opskit.fuse(lambda a, b: COVERED[name](a * a, b)), *arguments("d"))
    assert said.kernels and not said.breaks
