"""The functions that real formulas take from `scipy.special`, with its dtypes."""

from typing import Any

from opskit.frontend.operators import Operator
from opskit.frontend.scipy_ufunc import SciPyUfunc

__all__ = ["erf", "erfc", "expit", "ndtr"]


def _operator(name: str, doc: str) -> Operator:
    ufunc: Any = SciPyUfunc(name, f"{doc} Called as `scipy.special.{name}` is.")
    return Operator(ufunc, __name__)


erf = _operator("erf", "The error function.")
erfc = _operator("erfc", "`1 - erf(x)`, accurate also where that is tiny.")
ndtr = _operator("ndtr", "The standard normal distribution function.")
expit = _operator("expit", "The logistic function `1 / (1 + exp(-x))`.")
