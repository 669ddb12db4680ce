"""Products of vectors and of thin matrices, as products and sums. Those of wide ones are BLAS's."""

import operator
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opskit.compositions.common import Value, in_c_order
from opskit.compositions.matrices import thin_product
from opskit.compositions.parameters import table
from opskit.frontend.arguments import Fallback, LeftToNumpy
from opskit.frontend.fallback import call_numpy
from opskit.frontend.policy import SMALLEST_GAIN
from opskit.ir.builder import native
from opskit.kernels.installed_numpy import RELEASE
from opskit.schedule.forms import is_one
from opskit.schedule.sizes import Int, product
from opskit.trace.operands import ARRAYS, real
from opskit.trace.recorder import Recorder
from opskit.trace.recording import ignoring, recording
from opskit.trace.rules.reductions import total
from opskit.trace.symbols import Array
from opskit.trace.table import FUNCTIONS, METHODS, NATIVE, Function, Rule, rule
from opskit.trace.tree import Site

# Where BLAS is 1.5 to 5 times as fast, and so keeps any other product of floats:
MAX_REUSE = 2  # beyond so many terms for each element that is read or written,
MAX_REUSED_SUM = 8  # or beyond one such term, if each sum has more terms than this,
MAX_THIN = 32  # if two axes of the largest operand are longer than this,
SHORT_ROW = 16  # and for a sum down rows that are shorter than this.
MIN_THIN_ELEMENTS = 2**16  # for fewer, BLAS is done before a thin product's kernels have started
_OF_MATRICES = "ij", "jk"
_ALL_ERRORS = ("divide", "over", "under", "invalid")


def _extents(terms: Sequence[str], arrays: Sequence[Array]) -> dict[str, Int]:
    extents: dict[str, Int] = {}
    for labels, x in zip(terms, arrays, strict=True):
        if len(set(labels)) < len(labels):
            raise Fallback("a diagonal is taken")
        for label, n in zip(labels, x.shape, strict=True):
            if extents.setdefault(label, n) != n:
                raise Fallback("the extents of an axis differ")
    return extents


def contracted(
    terms: Sequence[str], result: str, operands: Sequence[object], has_blas: bool
) -> Value:
    """In Einstein's notation. The shapes alone decide whose order the sum takes, on any engine."""
    arrays = [*map(table, operands)]
    extents, dtype = _extents(terms, arrays), native(np.result_type(*arrays))
    if dtype.char not in "iIlLqQfd" or any(x.dtype.metadata for x in arrays):
        raise Fallback(f"a product of dtype {dtype} is not fused")
    sizes = [x.size for x in arrays]
    # The terms lie as the largest operand does, so that its rows are read in turn.
    chief = max(range(len(arrays)), key=lambda at: sizes[at])
    inward = [terms[chief][axis] for axis in arrays[chief].form.long_axes]
    labels = [*(x for x in extents if x not in inward), *inward[::-1]]
    if not arrays[0].form.on_device and sizes[chief] < SMALLEST_GAIN:
        raise LeftToNumpy("the arrays are too small to gain")
    is_large = sizes[chief] >= MIN_THIN_ELEMENTS or arrays[0].form.on_device
    if terms == _OF_MATRICES and is_large and (thin := thin_product(*arrays)) is not None:
        return thin
    if has_blas and dtype.kind == "f" and not arrays[0].form.on_device:
        moved = sum(sizes) + product(extents[label] for label in result)
        length = product(n for label, n in extents.items() if label not in result)
        reuse = MAX_REUSE if length <= MAX_REUSED_SUM else 1
        is_reused = product(extents.values()) > reuse * moved
        is_wide = sum(extents[label] > MAX_THIN for label in inward) > 1
        is_down_rows = inward[0] in result and inward[-1] not in result
        if is_reused or is_wide or (is_down_rows and extents[inward[0]] < SHORT_ROW):
            raise (Fallback if is_large else LeftToNumpy)(
                "BLAS is faster for a product of these shapes"
            )
    found: Any = None
    for own, x in zip(terms, arrays, strict=True):
        x = x.transpose(sorted(range(x.ndim), key=lambda axis: labels.index(own[axis])))
        x = x[tuple(slice(None) if label in own else None for label in labels)]
        found = x if found is None else np.multiply(found, x, dtype=dtype)
    found = total(found, tuple(k for k, label in enumerate(labels) if label not in result), dtype)
    kept = [label for label in labels if label in result]
    if kept == [*result]:
        return in_c_order(found)
    return found.transpose([*map(kept.index, result)]).copy()


def _may_be_ours(operands: Sequence[Any]) -> bool:
    return bool(product(x.size for x in operands if type(x) in ARRAYS) >= SMALLEST_GAIN)


def _contraction(called: Function | str) -> Callable[[Function], Function]:
    """Where it is not recorded, it runs as a trace alone."""

    def enter(record: Function) -> Function:
        def own(*args: Any, **keywords: Any) -> Any:
            recorder = Recorder()
            arrays = (*(np.asarray(x) if type(x) is list else x for x in args),)
            result = NATIVE if keywords else recorder.step(site, alone, arrays)
            recorder.flush()
            return call_numpy(alone.function, args, keywords) if result is NATIVE else real(result)

        rule(called, inputs=2, own=own, prefers_own=_may_be_ours)(record)
        entered = METHODS[called] if isinstance(called, str) else FUNCTIONS[id(called)]
        alone, site = Rule(entered.name, entered.function, record, is_alone=True), Site()
        return record

    return enter


@_contraction(np.matmul)
@_contraction(operator.matmul)
def matmul(a: Any, b: Any) -> Value:
    recording().reports_as = "matmul"
    a, b = table(a), table(b)
    stacks = [string.ascii_uppercase[: max(0, x.ndim - 2)][::-1] for x in (a, b)]
    if max(a.ndim, b.ndim) > 2 and not (a.form.is_c_contiguous and b.form.is_c_contiguous):
        raise Fallback("a stack of matrices is not in C order")
    rows, columns = "i" if a.ndim > 1 else "", "k" if b.ndim > 1 else ""
    terms = f"{stacks[0]}{rows}j", f"{stacks[1]}j{columns}"
    with ignoring("under"):  # BLAS rounds no product by itself, so a tiny one goes unreported
        return contracted(terms, max(stacks, key=len) + rows + columns, (a, b), has_blas=True)


@_contraction(np.dot)
@_contraction("dot")
def dot(a: Any, b: Any) -> Value:
    if table(b).ndim > 2:
        raise Fallback("the second array has more than two axes")
    if table(a).kind is b.kind is np.memmap and a.ndim + b.ndim > 2:
        raise Fallback("NumPy makes a memmap of the product of two")
    with ignoring(*(_ALL_ERRORS if RELEASE < (2, 3) else ())):
        result = matmul(a, b)
    recording().reports_as = "dot"
    return result


@_contraction(np.einsum)
def einsum(subscripts: Any, *operands: Any) -> Value:
    given, arrow, result = str.replace(subscripts, " ", "").partition("->")
    terms = given.split(",")
    if not arrow:
        result = "".join(sorted(x for x in given if given.count(x) == 1 and x != ","))
    letters = set(given) - {","}
    if not set(result) <= letters <= set(string.ascii_letters) or len(set(result)) < len(result):
        raise Fallback("the subscripts have an ellipsis, or are not valid")
    if letters == set(result):
        raise Fallback("einsum sums over no axis")
    arrays = [*map(table, operands)]
    kept = [[x for x in labels if x in result] for labels in terms]
    is_ordered = all(labels == sorted(labels, key=result.index) for labels in kept)
    if len(result) > 1 and not (
        is_ordered and all(map(_is_in_c_order, arrays)) and [*result] in kept
    ):
        raise Fallback("the result of einsum may not be in C order")
    with ignoring(*_ALL_ERRORS):
        return contracted(terms, result, arrays, has_blas=False)


def _is_in_c_order(x: Array) -> bool:
    return x.form.is_c_contiguous and not any(map(is_one, x.shape))
