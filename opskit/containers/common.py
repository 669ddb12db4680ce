"""What several adapters need."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import dask.array as da


def model_chunk(x: "da.Array") -> np.ndarray:
    """Zeros like the first chunk of a Dask array. An unknown extent is taken to be large."""
    extents = [sizes[0] for sizes in x.chunks]
    return np.zeros([2**16 if np.isnan(n) else n for n in extents], x.dtype)
