"""Products of two matrices that have one long extent. Their shapes decide each sum's order."""

from typing import Any

import numpy as np

from opskit.frontend.operators import operator_of
from opskit.ir.builder import native
from opskit.schedule.forms import broadcast_shape, dense
from opskit.schedule.nodes import Input
from opskit.schedule.sizes import Int
from opskit.trace.recording import recording
from opskit.trace.rules.elementwise import apply, packed
from opskit.trace.rules.reductions import total
from opskit.trace.symbols import Array

MAX_SHORT = 16  # beyond which BLAS is 3 to 9 times as fast
BLOCK = 256  # terms of a long sum, of which some dozens of rows fit the first-level cache


def _sum_of_products(a: Array, b: Array, axis: int) -> Any:
    """The terms are in C order, however the operands lie."""
    shape = broadcast_shape(a.shape, b.shape)
    form = dense(native(np.result_type(a, b)), shape, range(len(shape)), a.form.on_device)
    return total(apply(operator_of(np.multiply), (a, b), form=form), axis, form.dtype)


def _in_memory(x: Array, is_laid_out: bool) -> Array:
    script = recording()
    exists = type(script.nodes[script.read_base(x)]) is Input
    return x if exists and is_laid_out and x.dtype.isnative else packed(x)


def _of_many_rows(a: Array, b: Array) -> Array:
    a = _in_memory(a, a.form.is_c_contiguous or a.form.is_f_contiguous)
    return _sum_of_products(a[:, :, None], _in_memory(b, b.form.is_c_contiguous), 1)


def _of_long_sums(a: Array, b: Array) -> Array:
    """In each block, the sums are dot products of packed rows.

    The last block takes the rest too, so that no length needs a kernel of its own.
    """

    def products(start: Int, count: Int, length: Int) -> Any:
        blocks = (x[start : start + count * length].reshape(count, length, -1) for x in (a.T, b))
        rows, columns = (packed(x.swapaxes(1, 2)) for x in blocks)
        return _sum_of_products(rows[:, :, None], columns[:, None], -1)

    count = b.shape[0] // BLOCK - 1
    whole, rest = products(0, count, BLOCK), products(count * BLOCK, 1, b.shape[0] - count * BLOCK)
    return total(whole, 0, whole.dtype) + rest[0]


def thin_product(a: Array, b: Array) -> Array | None:
    """None unless it is as (n, 8) by (8, 8), or as (8, n) by (n, 8)."""
    (rows, length), columns = a.shape, b.shape[1]
    if not (rows > 1 and length > 1 and 1 < columns <= MAX_SHORT):
        return None
    if length <= MAX_SHORT:
        return _of_many_rows(a, b)
    return _of_long_sums(a, b) if rows <= MAX_SHORT and length >= 2 * BLOCK else None
