"""From a gufunc's source to machine code for the GPU, by way of the disk cache."""

import re
from collections.abc import Callable

from opskit.backends.cuda.internals import compile_gufunc, link, tool_versions
from opskit.runtime import disk_cache as disk

OLDEST_GPU = (7, 5)  # every GPU is given the same PTX, which is the one that the tests run
# No multiply may be contracted, whether or not a kernel's author thought of it.
NVVM_OPTIONS: dict[str, object] = {"opt": 3, "fma": False}
# For each thread, unless it would spill. Left to itself, the assembler saves registers by having
# fewer loads in flight: 4 in place of 16 for a maximum.
REGISTERS = 64


def _cached(text: str, setting: object, make: Callable[[], bytes]) -> bytes:
    return disk.cached(disk.key_of(text, setting, tool_versions()), make)


def ptx_of(source: str) -> str:
    """The PTX of the gufunc `work(item, descriptor, errors)` in `source`."""
    setting = OLDEST_GPU, NVVM_OPTIONS
    return _cached(source, setting, lambda: compile_gufunc(source, *setting).encode()).decode()


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """Machine code for a GPU of that compute capability."""
    make = lambda: link(ptx, capability, REGISTERS) or link(ptx, capability, None)  # noqa: E731
    return _cached(ptx, (capability, REGISTERS), make)


def entry_of(ptx: str) -> bytes:
    (name,) = re.findall(r"\.entry (\w+)", ptx)
    return name.encode()
