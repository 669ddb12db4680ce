"""Stands for one of SciPy's ufuncs, so that real arguments need no SciPy."""

import importlib
from typing import Any

import numpy as np

from opskit.frontend.arguments import Fallback


class SciPyUfunc:
    """What an operator asks of its ufunc. Calls that have no kernel go to `scipy.special`."""

    nin, nout, nargs, ntypes, identity, signature = 1, 1, 2, 2, None, None
    _resolve_dtypes_and_context = _get_strided_loop = None

    def __init__(self, name: str, doc: str) -> None:
        self.__name__, self.__doc__, self.types = name, doc, ["f->f", "d->d"]
        self.__signature__ = getattr(np.cbrt, "__signature__", None)

    def resolve_dtypes(self, dtypes: Any, **rules: Any) -> tuple[np.dtype, ...]:
        """SciPy's promotion: float32 stays, and every other real dtype becomes float64."""
        given = np.dtype(dtypes[0])
        if given.kind not in "biuf" or given.char == "g":
            raise Fallback(f"there is no kernel for dtype {given}; SciPy serves it")
        rules.setdefault("signature", (None, "f" if given.char == "f" else "d"))
        return np.cbrt.resolve_dtypes(dtypes, **rules)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        is_plain = len(args) == 1 and not keywords
        if is_plain and hasattr(type(args[0]), "knows_opskit"):  # within a fused function
            return args[0].__array_ufunc__(self, "__call__", *args)
        return getattr(importlib.import_module("scipy.special"), self.__name__)(*args, **keywords)
