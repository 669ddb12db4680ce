"""pandas, xarray and Dask objects in operators and fused functions.

A library's adapter is imported only once one of its objects turns up. It names the classes that
a fused function gets tracers for, as DEFERRABLE, and has these functions:

    call(operator, args, keywords)        an operator's result, or NotImplemented
    is_plain(container)                   whether it holds one array of numbers
    bare(operand)                         the array that a kernel would get, or one like it
    lift(operand)                         the operand as a container, where that changes nothing
    shadow(container)                     a cheap double, such as an empty slice
    preview(function, shadows, sources)   the shadow of a step's result, or None if the step does
                                          not mean the same on the bare arrays
    errors(function)                      the np.errstate under which the library runs that step
    evaluate(function, leaves, shadows)   `function` of the bare arrays, labelled as the shadows are
"""

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import Any

_CLASSES = {
    "pandas": ("Series", "DataFrame", "Index"),
    "xarray": ("DataArray", "Dataset", "Variable"),
    "dask": ("Array",),
}
PRECEDENCE = ("xarray", "pandas", "dask")  # the first wraps the others


def library_of(operand: object) -> str | None:
    kind: Any = type(operand)
    return _library_of_class(kind)


@cache
def _library_of_class(kind: type) -> str | None:
    for base in kind.__mro__:
        library = base.__module__.partition(".")[0]
        if base.__name__ in _CLASSES.get(library, ()):
            return library
    return None


def adapter_for(operands: Iterable[object]) -> Any:
    """The adapter that answers for these operands, or None."""
    present = set(map(library_of, operands))
    for library in PRECEDENCE:
        if library in present:
            return import_module(f"{__name__}.{library}_objects")
    return None
