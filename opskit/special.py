"""The functions that real formulas take from `scipy.special`, with its dtypes.

There is one for each record in `opskit.kernels` that has a `special` docstring.
"""

from typing import TYPE_CHECKING, Any, cast

from opskit.frontend.operators import Operator
from opskit.frontend.scipy_ufunc import SciPyUfunc
from opskit.kernels.record import catalogue

if TYPE_CHECKING:

    def __getattr__(name: str) -> Operator: ...


def _operator(name: str) -> Operator:
    doc = f"{catalogue()[name].special} Called as `scipy.special.{name}` is."
    return Operator(cast(Any, SciPyUfunc(name, doc)), __name__)


__all__ = sorted(name for name, record in catalogue().items() if record.special)
globals().update({name: _operator(name) for name in __all__})
