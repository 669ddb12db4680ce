"""Operators with the names and dtypes of SciPy's ufuncs. Real arguments need no SciPy."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from opskit.frontend.arguments import Dtypes, Fallback
from opskit.frontend.operators import Operator
from opskit.kernels.record import record_of

_MODELS = {1: np.cbrt, 2: np.hypot}  # by their inputs: ufuncs that have real loops alone


@cache
def scipy_operator(name: str) -> Operator:
    record = record_of(name)
    nin = next(iter(record.kernels)).index("->")

    def resolve(dtypes: tuple[Any, ...], **rules: Any) -> Dtypes:
        """SciPy's promotion: float32 stays if every operand has it. The rest becomes float64."""
        operands = list(map(np.dtype, dtypes[:nin]))
        given = np.result_type(*operands)
        if given.kind not in "biuf" or given.char == "g":
            raise Fallback(f"there is no kernel for dtype {given}, so SciPy runs the call")
        is_single = all(np.can_cast(x, "f") for x in operands) and (
            all(x.char == "f" for x in operands) or narrow_is_single()
        )
        rules.setdefault("signature", (*[None] * nin, "f" if is_single else "d"))
        return _MODELS[nin].resolve_dtypes(dtypes, **rules)

    @cache
    def narrow_is_single() -> bool:
        """Whether float16 and short integers give float32, which changes with SciPy's release."""
        has_scipy = find_spec("scipy") is not None
        return has_scipy and reference(*[np.empty(0, "e")] * nin).dtype == np.float32

    def reference(*args: Any, **keywords: Any) -> Any:
        return getattr(import_module("scipy.special"), record.name)(*args, **keywords)

    reference.__name__ = record.name
    operator = Operator(record.name, (nin, 1), resolve, reference, "opskit.special")
    operator.__doc__ = f"{record.special} Called as `scipy.special.{record.name}` is."
    operator.__signature__ = getattr(_MODELS[nin], "__signature__", None)
    return operator
