"""What the quantiles and the scatters share: plain operands, and a call that is ready to run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opskit.backends.cpu.routine import Routine
from opskit.backends.cuda.arrays import has_device_array
from opskit.backends.streams import Stream, whole
from opskit.frontend.arguments import Fallback
from opskit.runtime.options import current


@dataclass
class Job:
    """Calling it gives the result, or NotImplemented if the values turn out to be NumPy's case."""

    plan: Routine
    label: str
    run: Callable[[], Any]

    def __call__(self) -> Any:
        return self.run()


def require_size(size: int, min_size: int) -> None:
    """A job is planned anew for each call, which takes 50 to 150 µs."""
    if size < min_size and current.get().engine == "auto":
        raise Fallback(f"{size} elements are too few to gain")


def host_array(x: Any, kinds: str) -> np.ndarray:
    """`x` as a plain array of one of these kinds, and in native byte order."""
    x = whole(x)
    if current.get().engine == "cuda" or has_device_array([x]):
        raise Fallback("quantiles and scatters have no GPU kernel")
    default = np.ndarray.__array_function__
    is_plain = getattr(type(x), "__array_function__", default) is default
    if not is_plain or type(array := np.asanyarray(x)) not in (np.ndarray, np.memmap):
        raise Fallback(f"{type(x).__name__} may have its own idea of the call")
    if array.dtype.kind not in kinds or array.dtype.char in "gG" or not array.size:
        raise Fallback(f"there is no kernel for {array.dtype}, or for an empty array")
    return np.asarray(array, None if array.dtype.isnative else array.dtype.newbyteorder())


def host_operand(x: Any, kinds: str) -> np.ndarray | Stream:
    """The same for an operand that is read `in_blocks`."""
    is_fit = type(x) is Stream and x.dtype.kind in kinds and x.dtype.isnative
    return x if is_fit else host_array(x, kinds)
