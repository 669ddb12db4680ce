"""How a CPU kernel gets a tile of each operand as dense memory, and puts results back."""

from opskit.backends.memory import CACHE_LINE, call_address, copy_bytes, field, stream_bytes
from opskit.kernels.primitives import inlined, select
from opskit.runtime.descriptor_fields import DIRECT, SLOTS, STREAMED, STRIDED_COPY


@inlined
def fetch(plan: int, slot: int, itemsize: int, start: int, count: int, buffer: int) -> int:
    """The address of an input's tile: in the array if it is dense there, else in `buffer`."""
    base, mode = field(plan, SLOTS + 2 * slot), field(plan, SLOTS + 2 * slot + 1)
    if mode < SLOTS:
        return base + start * itemsize
    return call_address(field(plan, STRIDED_COPY), (plan + 8 * mode, base, start, count, buffer, 1))


@inlined
def reserve(plan: int, slot: int, itemsize: int, start: int, buffer: int) -> int:
    """The address at which to compute an output's tile."""
    base, mode = field(plan, SLOTS + 2 * slot), field(plan, SLOTS + 2 * slot + 1)
    return select(mode == DIRECT, base + start * itemsize, buffer)


@inlined
def flush(plan: int, slot: int, itemsize: int, start: int, count: int, buffer: int) -> None:
    base, mode = field(plan, SLOTS + 2 * slot), field(plan, SLOTS + 2 * slot + 1)
    to, size = base + start * itemsize, count * itemsize
    if mode == STREAMED and (to | size) & 15 == 0 and size >= CACHE_LINE:
        stream_bytes(to, buffer, size)
    elif mode >= SLOTS:
        call_address(field(plan, STRIDED_COPY), (plan + 8 * mode, base, start, count, buffer, 0))
    elif mode != DIRECT:
        copy_bytes(to, buffer, size)
