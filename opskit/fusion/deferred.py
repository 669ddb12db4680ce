"""The tracer for a pandas, xarray or Dask object inside a fused function."""

import copy
import operator
import sys
from collections.abc import Callable
from functools import partial
from inspect import getattr_static, isfunction
from typing import Any

import numpy as np

from opskit.containers import adapter_for, overrides_operators
from opskit.fusion.terms import Term

_IN_THE_SHADOW = {"dtype", "ndim", "name", "dims"}
_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_UNREFLECTED = "lt le gt ge eq ne neg pos abs invert"
_PASSED_ON = """array bool complex contains delitem divmod float format index int iter
    len matmul rdivmod reduce_ex repr rmatmul round setattr setitem str"""


class Deferred:
    """Puts elementwise steps off, and passes for its container in `isinstance`."""

    __slots__ = ("__weakref__", "_session", "_term")
    _session: Any
    _term: Term

    def __init__(self, session: Any, term: Term) -> None:
        object.__setattr__(self, "_session", session)
        object.__setattr__(self, "_term", term)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._term.shadow if self._term.value is None else self._term.value)

    @property
    def __pandas_priority__(self) -> int | None:
        """A real Series on the left defers to us, unless its caller needs a result to go on with.

        `+=` does, and so may a subclass's operator that calls `super()`.
        """
        is_in_place = sys._getframe(2).f_code.co_name == "_inplace_method"
        left: type = type(sys._getframe(1).f_locals.get("self"))
        return None if is_in_place or overrides_operators(left) else 10_000

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method == "__call__" and not keywords and ufunc.nout == 1 and not ufunc.signature:
            return self._session.apply(ufunc, *inputs)
        return self._session.perform(getattr(ufunc, method), *inputs, **keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if function in (np.where, np.clip) and len(args) == 3 and not keywords:
            return self._session.apply(function, *args)
        return self._session.perform(function, *args, **keywords)

    def __copy__(self) -> Any:
        return self._session.perform(copy.copy, self)  # a Dask array has no method for it

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return real(self._session.perform(copy.deepcopy, self, memo))

    def __getitem__(self, key: Any) -> Any:
        if type(key) is str and self._term.value is not None:  # a column or a variable
            return self._session.wrap(self._term.value[key])
        return self._session.perform(operator.getitem, self, key)

    def __getattr__(self, name: str) -> Any:
        session, value = self._session, self._term.value
        if name.startswith("_"):  # a library is at work, which may go by type(): no more tracers
            return real(session.perform(getattr, self, name))
        if isfunction(method := getattr_static(self.__class__, name, None)):
            return partial(session.perform, method, self)
        if value is None and name in _IN_THE_SHADOW:
            return getattr(self._term.shadow, name)
        if value is not None:
            found = getattr(value, name)
            if adapter_for([found]) or name in (*_IN_THE_SHADOW, "shape", "size"):
                return session.wrap(found)  # nothing can change through it unseen
        return session.perform(getattr, self, name)


def real(x: Any) -> Any:
    """`x` without tracers, through tuples, lists and dicts. Their steps must be settled."""
    kind = type(x)
    if kind is Deferred:
        return x._term.value
    if kind is dict and any(real(item) is not item for item in x.values()):
        return {key: real(item) for key, item in x.items()}
    if kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        items = list(map(real, x))
        if any(map(operator.is_not, items, x)):
            return getattr(kind, "_make", kind)(items)
    return x


def _pass_on(name: str) -> Callable[..., Any]:
    def method(self: Deferred, /, *args: Any, **keywords: Any) -> Any:
        if not hasattr(self.__class__, name):
            raise TypeError(f"{self.__class__.__name__!r} object does not support {name}")
        return real(self._session.perform(getattr(self.__class__, name), self, *args, **keywords))

    return method


def _define_operators() -> None:
    methods: dict[str, Any] = {name: _pass_on(f"__{name}__") for name in _PASSED_ON.split()}
    for name in (_BINARY + " " + _UNREFLECTED).split():
        plain = getattr(operator, f"__{name}__")
        methods[name] = lambda x, *y, plain=plain: x._session.apply(plain, x, *y)
    for name in _BINARY.split():
        plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
        methods[f"r{name}"] = lambda x, y, plain=plain: x._session.apply(plain, y, x)
        methods[f"i{name}"] = lambda x, y, in_place=in_place: x._session.perform(in_place, x, y)
    for name, method in methods.items():
        setattr(Deferred, f"__{name}__", method)


_define_operators()
