"""NumPy's and SciPy's functions that are a few lines over ufuncs, reductions and views.

Every module here is imported, which enters its compositions in the table of rules.
"""

import pkgutil
from importlib import import_module

from opskit.compositions.registry import BY_NAME

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    import_module(_module.name)

# What `opskit` exports. The rest serve fused functions.
_PUBLIC = """
    sum prod any all count_nonzero nansum nanprod mean average var std nanmean nanvar nanstd
    min max amin amax ptp argmin argmax nanmin nanmax nanargmin nanargmax
    cumsum cumprod nancumsum nancumprod allclose array_equal
"""
STATISTICS = {name: BY_NAME[name] for name in _PUBLIC.split()}
