"""Spares a tile the costly branches of users' operators, where few of its elements take them.

SIMD code computes both sides of a branch. So a first pass leaves such branches out, and marks the
elements that needed them. A few are then computed one by one. If there are many, the tile is
computed as usual, and so are those that follow it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from opskit.backends import memory
from opskit.backends.cpu.finiteness import write_finiteness_check
from opskit.backends.cpu.tiles import WAITS
from opskit.ir.source import Element

MAX_SHARE = 32  # one element in so many: alone, each takes about as long as a dozen in SIMD code
SKIPPED_TRIES = 15  # after a piece that has more


def has_rare_branches(element: Element) -> bool:
    kernels = element.kernels.values()
    can_retry = not (element.graph.underflow or any(x.is_scalar for x in kernels))
    return can_retry and any(x.cheap_attempt for x in kernels)


@contextmanager
def sparing_rare_branches(
    element: Element,
    tile: int,
    read: Callable[[int, str], str],
    index: str,
    store: Callable[[], None],
) -> Iterator[None]:
    """The block writes the usual passes."""
    if not has_rare_branches(element):
        yield
        return
    graph, out = element.graph, element.out
    cheap = Element(graph, out)
    cheap.ready = element.ready
    cheap.kernels = {
        number: replace(kernel, attempt=kernel.cheap_attempt or kernel.attempt)
        for number, kernel in element.kernels.items()
    }

    out.line(f"marks, marked = {out.call(memory.scratch, tile + 8)}, np.int32(0)")
    out.line(f"is_rare, waits = False, {out.call(memory.field, 'cursor', WAITS)} - 1")
    with out.block("if waits < 0:"):
        with out.block("for i in range(count):"):
            out.line("clean = precondition = True")
            cheap.compute(read, index, slow_path=False, speculative=True)
            write_finiteness_check(cheap)
            store()
            out.line("mark = np.uint8(not clean & precondition)")
            tag = max(graph.outputs, default=0) + 1  # a stage may run for its warnings alone
            out.line(out.call(memory.store_output, "marks", "i", "mark", tag))
            out.line("marked = np.int32(marked + mark)")
        out.line(f"is_rare, clean = {MAX_SHARE} * marked <= count, True")
        out.line(f"waits = 0 if is_rare else {SKIPPED_TRIES}")
    out.line(out.call(memory.put, "cursor", WAITS, "waits"))
    with out.block("if is_rare:"), out.block("for word in range(0, count if marked else 0, 8):"):
        has_marks = out.call(memory.field, "marks + word", 0)
        out.line(f"word_end = min(word + 8, count) if {has_marks} else 0")
        is_marked = out.call(memory.load, "marks", "i", "np.bool_")
        with out.block("for i in range(word, word_end):"), out.block(f"if {is_marked}:"):
            element.compute(read, index, slow_path=True)
            element.note_errors("errors")
            store()
    with out.block("else:"):
        yield
