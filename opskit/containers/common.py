"""What several adapters need."""

from collections.abc import Iterable
from typing import Any

import numpy as np


def model_chunk(x: Any) -> np.ndarray:
    """Zeros like the first chunk of a Dask array. An unknown extent is taken to be large."""
    extents = [sizes[0] for sizes in x.chunks]
    return np.zeros([2**16 if np.isnan(n) else n for n in extents], x.dtype)


def first_asked(operands: Iterable[object], classes: Any) -> Any:
    """The one among instances of `classes` that NumPy asks: the leftmost, but subclasses first."""
    found = [x for x in operands if isinstance(x, classes)]
    kinds = set(map(type, found))
    return next(x for x in found if not any(issubclass(k, type(x)) for k in kinds - {type(x)}))
