"""Finds the subclasses of pandas, xarray and Dask containers that keep a call from being traced."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType

from opskit.containers import container_base, overrides_operators


@lru_cache(1024)
def _names(code: CodeType) -> frozenset[str]:
    """Of the globals and attributes that it reads, also in its lambdas and inner functions."""
    inner = [_names(constant) for constant in code.co_consts if type(constant) is CodeType]
    return frozenset(code.co_names).union(*inner)


def _variables(function: object) -> list[object]:
    """The values that a function reads other than through its arguments."""
    function = getattr(function, "__func__", function)
    if type(function) is not FunctionType:
        return []
    values = [*map(function.__globals__.get, _names(function.__code__))]
    values += *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is still empty
            values.append(cell.cell_contents)
    return values


def why_untraced(function: Callable[..., object], arguments: Iterable[object]) -> str | None:
    """Why the plain function must run, if it must.

    An operator that is overridden must not be given a tracer: the library's own, which it calls
    through `super()`, would answer NotImplemented.
    """
    given = filter(container_base, map(type, arguments))
    reached = filter(overrides_operators, map(type, _variables(function)))
    kind = next(given, None) or next(reached, None)
    return f"{kind.__name__} is a subclass, so its library runs the call" if kind else None
