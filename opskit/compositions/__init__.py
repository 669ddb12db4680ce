"""NumPy's and SciPy's functions that are a few lines over ufuncs, reductions and views.

Each module registers its own with `opskit.fusion.composition`.
"""

from opskit.compositions import extrema, moments, sums
from opskit.fusion.composition import Composition

# What `opskit` exports. The rest serve fused functions.
STATISTICS = {
    name: each
    for module in (extrema, moments, sums)
    for name, each in vars(module).items()
    if type(each) is Composition
}
