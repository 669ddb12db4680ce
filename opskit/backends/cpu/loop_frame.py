"""The arguments of a gufunc's loop, as NumPy would pass them, in one block of memory."""

from opskit.backends.memory import call_address, field, put, scratch
from opskit.kernels.primitives import inlined

# Three operands, two extents and four strides. Then comes the loop that runs on one thread.
EXTENTS, STRIDES, SERIAL_LOOP, FRAME_BYTES = 3, 5, 9, 80


@inlined
def run_items(loop: int, frame: int) -> None:
    call_address(loop, (frame, frame + 8 * EXTENTS, frame + 8 * STRIDES, 0))


@inlined
def run_item(frame: int, item: int) -> None:
    own = scratch(FRAME_BYTES)
    operands = field(frame, 0) + 8 * item, field(frame, 1), field(frame, 2)
    for at, value in enumerate(operands):
        put(own, at, value)
    for at, value in enumerate((1, field(frame, EXTENTS + 1))):
        put(own, EXTENTS + at, value)
    call_address(field(frame, SERIAL_LOOP), (own, own + 8 * EXTENTS, frame + 8 * STRIDES, 0))
