"""Drop-in NumPy operators with NumPy's answers, on every core and on the GPU."""

import numpy as _np

from opskit import random, special
from opskit.acceleration.switch import accelerate
from opskit.capture import explain as _explain_fused  # noqa: F401  which registers itself
from opskit.capture.function import fuse
from opskit.capture.function import unpickle_fused as _unpickle_fused  # noqa: F401  for pickles
from opskit.capture.observer import FusionError
from opskit.cli.notebook import load_ipython_extension  # noqa: F401  for IPython
from opskit.compositions import STATISTICS as _STATISTICS
from opskit.frontend.explain import explain
from opskit.frontend.functions import astype, clip, round, where
from opskit.frontend.histograms import bincount, histogram
from opskit.frontend.operators import operator_of as _operator_of
from opskit.frontend.quantiles import (
    median,
    nanmedian,
    nanpercentile,
    nanquantile,
    percentile,
    quantile,
)
from opskit.jit import njit as _njit  # noqa: F401  which registers itself
from opskit.jit.decorator import vectorize
from opskit.runtime.options import options

__version__ = "0.3.0"

_operators = {
    name: _operator_of(ufunc)
    for name, ufunc in {**vars(_np), "div": _np.divide}.items()
    if isinstance(ufunc, _np.ufunc) and ufunc.signature is None
}
globals().update(_operators | _STATISTICS)

__all__ = ["astype", "clip", "explain", "options", "random", "round", "special", "where"]
__all__ += ["FusionError", "accelerate", "fuse", "vectorize", *sorted(_operators)]
__all__ += ["bincount", "histogram", "median", "percentile", "quantile"]
__all__ += ["nanmedian", "nanpercentile", "nanquantile"]
# `from opskit import *` leaves Python's own functions of these names alone.
__all__ += sorted(_STATISTICS.keys() - {"all", "any", "max", "min", "sum"})

# Any other name is NumPy's, so that `import opskit as np` works, even if a subpackage has it too.
_theirs = (vars(_np).keys() & _np.__all__) - {*__all__, *_STATISTICS}
globals().update({name: getattr(_np, name) for name in _theirs if not name.startswith("_")})


def __getattr__(name: str) -> object:
    """NumPy imports some modules on first use, and has advice on the names that it dropped."""
    if name.startswith("_"):
        raise AttributeError(f"module 'opskit' has no attribute {name!r}")
    return getattr(_np, name)
