"""Spares a piece the costly work that few of its elements need, such as a rare branch's.

SIMD code computes both sides of a branch. So a first pass makes the kernels' cheap attempts, and
marks the elements for which those fail. A second one goes over a list of the marked elements.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace

import numpy as np

from opskit.backends.cpu.simd import unroll_whole
from opskit.backends.cpu.tiles import WAITS
from opskit.backends.memory import field, load, load_input, put, scratch, store, store_output
from opskit.internals.numba_internals import ir, types
from opskit.ir.source import Element, Writer
from opskit.kernels.primitives import (
    Emitter,
    Number,
    apart,
    bookkeeping,
    popcount,
    primitive,
    trailing_zeros,
)

WORD = 64  # marks that are listed at a time. The marks and the list need room for so many more.
USUAL = 8  # of a word's, which are listed with no branch
LANES = 16  # of the widest vector
MIN_COUNT = 96  # elements in a row. In a shorter one, the second pass mostly waits for the first.
# One element in so many may be marked. In scalar code, each takes as long as a dozen in SIMD code.
MAX_SHARE, MAX_SCALAR_SHARE = 3, 32
SKIPPED_TRIES = 15  # after a piece that has more
MAX_KERNELS = 64  # in a loop, since it is compiled for each pass


def has_cheap_attempt(element: Element) -> bool:
    kernels = element.kernels.values()
    can_retry = not (element.graph.underflow or any(x.is_scalar for x in kernels))
    return can_retry and len(kernels) <= MAX_KERNELS and any(x.cheap_attempt for x in kernels)


def with_cheap_attempts(element: Element) -> Element:
    cheap = copy(element)
    cheap.kernels = {
        number: replace(kernel, attempt=kernel.cheap_attempt or kernel.attempt)
        for number, kernel in element.kernels.items()
    }
    return cheap


@primitive(lambda address: types.uint64(types.int64))
def _word_at(e: Emitter, address: Number) -> Number:
    """A bit for each byte that is not zero."""
    b, kind = e.builder, ir.VectorType(e.i8, WORD)
    marks = b.load(b.inttoptr(address, kind.as_pointer()), align=1)
    return b.bitcast(b.icmp_unsigned("!=", marks, kind(None)), e.i64)


@apart
@bookkeeping
def list_marks(marks: int, count: int, places: int, multiple: int) -> int:
    """Returns how many it lists. The first is repeated up to a `multiple`, for whole vectors."""
    found = 0
    for k in range(WORD // 8):
        put(marks + count, k, 0)
    for at in range(0, count, WORD):
        word = _word_at(marks + at)
        end = found + int(np.int64(popcount(word)))
        for turn in range(found, end, USUAL):
            for k in range(USUAL):
                store(places, turn + k, np.uint16(at + np.int64(trailing_zeros(word))))
                word &= word - np.uint64(1)
                unroll_whole()
        found = end
    whole = (found + multiple - 1) & -multiple
    for k in range(found, whole):
        store(places, k, load(places, 0, np.uint16))
    return whole


@contextmanager
def marking(out: Writer, piece: int, is_scalar: bool) -> Iterator[None]:
    """The first pass. After it, `are_few` says whether only the marked elements are left."""
    share, multiple = (MAX_SCALAR_SHARE, 1) if is_scalar else (MAX_SHARE, LANES)
    out.line(f"marks, marked = {out.call(scratch, piece + WORD)}, 0")
    out.line(f"places = {out.call(scratch, 2 * (piece + WORD))}")
    out.line(f"are_few, waits = False, {out.call(field, 'cursor', WAITS)} - 1")
    with out.block(f"if waits < 0 and count >= {MIN_COUNT}:"):
        with out.block("for i in range(count):"):
            out.line("clean = True")
            yield
        out.line(f"marked = {out.call(list_marks, 'marks', 'count', 'places', multiple)}")
        out.line(f"are_few = {share} * marked <= count")
        out.line(f"waits = 0 if are_few else {SKIPPED_TRIES}")
    out.line(out.call(put, "cursor", WAITS, "waits"))


def mark_unless_clean(out: Writer) -> None:
    out.line(out.call(store_output, "marks", "i", "not clean", -1))  # a slot of no output


@contextmanager
def each_marked(out: Writer) -> Iterator[None]:
    with out.block("for listed in range(marked):"):
        out.line(f"i = np.int64({out.call(load_input, 'places', 'listed', 'np.uint16')})")
        yield
