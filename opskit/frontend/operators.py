"""The operator objects, which stand in for NumPy's ufuncs."""

from functools import cache
from typing import Any

import numpy as np

from opskit.frontend import methods
from opskit.frontend.arguments import Fallback
from opskit.frontend.caller import Caller
from opskit.frontend.reduce import reduce

_ATTRIBUTES: tuple[str, ...] = ("nargs", "ntypes", "types", "identity", "signature")
_ATTRIBUTES += ("_resolve_dtypes_and_context", "_get_strided_loop")


class Operator(Caller):
    """A NumPy ufunc's signature, attributes and answers, computed by opskit's kernels."""

    nargs: int
    ntypes: int
    types: list[str]
    identity: Any
    signature: None

    def __init__(self, ufunc: np.ufunc, module: str = "opskit") -> None:
        super().__init__(ufunc)
        self.__name__ = self.__qualname__ = ufunc.__name__
        self.__module__, self.__doc__ = module, ufunc.__doc__
        for name in _ATTRIBUTES:
            setattr(self, name, getattr(ufunc, name))
        self.__signature__ = getattr(ufunc, "__signature__", None)

    def reduce(self, /, *args: Any, **keywords: Any) -> Any:
        """As `numpy.ufunc.reduce`. Float sums and products are taken in pairs, in a fixed order."""
        return reduce(self._ufunc, args, keywords)

    def accumulate(self, /, *args: Any, **keywords: Any) -> Any:
        """As `numpy.ufunc.accumulate`."""
        return methods.in_order(self._ufunc, "accumulate", args, keywords)

    def reduceat(self, /, *args: Any, **keywords: Any) -> Any:
        """As `numpy.ufunc.reduceat`."""
        return methods.in_order(self._ufunc, "reduceat", args, keywords)

    def outer(self, /, *args: Any, **keywords: Any) -> Any:
        """As `numpy.ufunc.outer`."""
        try:
            operands = methods.outer_operands(self._ufunc, args, keywords)
        except Fallback:
            operands = None
        if operands is None:
            return methods.in_order(self._ufunc, "outer", args, keywords)
        return self(*operands, **keywords)

    def at(self, /, *args: Any, **keywords: Any) -> Any:
        """As `numpy.ufunc.at`."""
        return methods.in_order(self._ufunc, "at", args, keywords)

    def resolve_dtypes(self, /, *args: Any, **keywords: Any) -> tuple[np.dtype, ...]:
        """As `numpy.ufunc.resolve_dtypes`."""
        return self._ufunc.resolve_dtypes(*args, **keywords)

    def __repr__(self) -> str:
        return f"<opskit ufunc {self.__name__!r}>"

    def __reduce__(self) -> str:
        return self.__name__


@cache
def numpy_operators() -> dict[str, Operator]:
    """An operator for each elementwise ufunc, under each of NumPy's names for it."""
    ufuncs = {
        name: value
        for name, value in vars(np).items()
        if isinstance(value, np.ufunc) and value.signature is None
    }
    operators = {ufunc: Operator(ufunc) for ufunc in set(ufuncs.values())}
    return {name: operators[ufunc] for name, ufunc in ufuncs.items()}
