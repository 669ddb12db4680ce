"""NumPy's and SciPy's functions that are a few lines over ufuncs, reductions and views.

Importing a module enters its compositions in the table of rules.
"""

from opskit.compositions import (
    comparisons,
    contractions,
    cumulative,
    differences,
    extrema,
    formulas,
    joining,
    moments,
    sums,
)
from opskit.compositions.registry import BY_NAME

__all__ = ["comparisons", "contractions", "cumulative", "differences", "extrema", "formulas"]
__all__ += ["joining", "moments", "sums"]

# What `opskit` exports. The rest serve fused functions.
_PUBLIC = """
    sum prod any all count_nonzero nansum nanprod mean average var std nanmean nanvar nanstd
    min max amin amax ptp argmin argmax nanmin nanmax nanargmin nanargmax
    cumsum cumprod nancumsum nancumprod allclose array_equal
"""
STATISTICS = {name: BY_NAME[name] for name in _PUBLIC.split()}
