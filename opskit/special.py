"""The functions that real formulas take from `scipy.special`, with its dtypes.

There is a ufunc for each record in `opskit.kernels` that has a `special` docstring.
"""

from typing import TYPE_CHECKING

from opskit.compositions.softmax import log_softmax, logsumexp, softmax
from opskit.frontend.operators import Operator
from opskit.frontend.scipy_operators import scipy_operator
from opskit.kernels.record import catalogue

if TYPE_CHECKING:

    def __getattr__(name: str) -> Operator: ...


__all__ = sorted(name for name, record in catalogue().items() if record.special)
globals().update({name: scipy_operator(name) for name in __all__})
__all__ += ["log_softmax", "logsumexp", "softmax"]
