"""pandas, xarray and Dask objects in operators and fused functions.

A library's adapter is imported only once one of its objects turns up. Adapters know what the
library's own classes do. A subclass may change any of that, so its calls fall back to NumPy.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from importlib import import_module
from types import UnionType
from typing import Any, Protocol, cast

_INDEXES = ("", "Range", "Multi", "Categorical", "Interval", "Datetime", "Timedelta", "Period")
# In the order of precedence: each library wraps the objects of those after it.
_CLASSES = {
    "xarray": {"DataArray", "Dataset", "Variable", "IndexVariable"},
    "pandas": {"Series", "DataFrame", *(f"{kind}Index" for kind in _INDEXES)},
    "dask": {"Array"},
}


class Adapter(Protocol):
    """A library's module. Its containers are `Any` here, because their classes differ."""

    TRACED: type | UnionType  # the classes that a fused function gets tracers for

    def call(
        self, op: Callable[..., Any], args: Sequence[object], keywords: Mapping[str, object]
    ) -> Any:
        """An operator's result, or NotImplemented."""

    def is_plain(self, x: object) -> bool:
        """Whether `x` is a container of one array of numbers."""

    def bare(self, x: object) -> Any:
        """The array that a kernel would get, or one like it."""

    def lift(self, x: object) -> object:
        """An operand as the library's operators convert it."""

    def shadow(self, x: Any) -> Any:
        """A container like `x` that costs nothing to compute with, such as an empty slice."""

    def preview(
        self, function: Callable[..., Any], shadows: Sequence[Any], sources: Sequence[Any]
    ) -> Any:
        """The shadow of a step's result, or None if the step differs on the bare arrays."""

    def errors(self, function: Callable[..., Any]) -> dict[str, object]:
        """The `np.errstate` under which the library runs that step."""

    def evaluate(
        self, function: Callable[..., Any], leaves: Sequence[Any], shadows: Sequence[Any]
    ) -> list[Any]:
        """`function` of the bare arrays, labelled as the shadows are."""


@cache
def _library_of_class(kind: type) -> str | None:
    library = str(getattr(kind, "__module__", "")).partition(".")[0]  # a proxy's is no string
    return library if kind.__name__ in _CLASSES.get(library, ()) else None


def library_of(x: object) -> str | None:
    """Whose container `x` is. An instance of a subclass is nobody's."""
    kind: type = type(x)
    return _library_of_class(kind)


@cache
def container_base(kind: type) -> type | None:
    """If `kind` is a subclass of a library's container, that container."""
    base = next(filter(_library_of_class, kind.__mro__), None)
    return None if base is kind else base


def adapter_for(operands: Iterable[object]) -> Adapter | None:
    """The adapter that answers for these operands, if one does."""
    kinds: set[type] = set(map(type, operands))
    if any(map(container_base, kinds)):
        return None
    present = set(map(_library_of_class, kinds))
    for library in _CLASSES:
        if library in present:
            return cast(Adapter, import_module(f"{__name__}.{library}_objects"))
    return None
