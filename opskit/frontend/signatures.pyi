"""The operators' signatures, for editors and type checkers."""

from types import EllipsisType
from typing import Any, Literal, TypedDict, Unpack

from numpy.typing import ArrayLike, DTypeLike

from opskit.frontend.operators import Operator

class _Keywords(TypedDict, total=False):
    where: ArrayLike
    casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"]
    order: Literal["K", "A", "C", "F"] | None
    dtype: DTypeLike | None
    subok: bool
    signature: str | tuple[DTypeLike | None, ...]

class Unary(Operator):
    def __call__(self, x: Any, /, out: Any = None, **keywords: Unpack[_Keywords]) -> Any: ...

class Binary(Operator):
    def __call__(
        self, x1: Any, x2: Any, /, out: Any = None, **keywords: Unpack[_Keywords]
    ) -> Any: ...

class UnaryPair(Operator):
    def __call__(
        self,
        x: Any,
        out1: Any = None,
        out2: Any = None,
        /,
        *,
        out: tuple[Any, Any] | EllipsisType = ...,
        **keywords: Unpack[_Keywords],
    ) -> tuple[Any, Any]: ...

class BinaryPair(Operator):
    def __call__(
        self,
        x1: Any,
        x2: Any,
        out1: Any = None,
        out2: Any = None,
        /,
        *,
        out: tuple[Any, Any] | EllipsisType = ...,
        **keywords: Unpack[_Keywords],
    ) -> tuple[Any, Any]: ...
