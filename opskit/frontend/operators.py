"""The operator objects, which stand in for NumPy's ufuncs."""

from functools import cache
from typing import Any

import numpy as np

from opskit.containers import adapter_for
from opskit.frontend import methods, policy
from opskit.frontend.arguments import LeftToNumPy
from opskit.frontend.dispatch import dispatch
from opskit.frontend.keys import IS_DENSE, IS_PLAIN, SCALARS, Key, given_outputs, key_of
from opskit.frontend.reduce import reduce
from opskit.frontend.routing import REFUSALS
from opskit.plans.options import DEFAULTS, Options, current

ndarray = np.ndarray
TINY = 90  # two such operands broadcast to fewer elements than policy.SMALLEST_GAIN
REMEMBERED_CALLS = 1024
_ATTRIBUTES: tuple[str, ...] = ("nin", "nout", "nargs", "ntypes", "types", "identity", "signature")
_ATTRIBUTES += ("_resolve_dtypes_and_context", "_get_strided_loop")


class Operator:
    """A NumPy ufunc's signature, attributes and answers, computed by opskit's kernels."""

    nin: int
    nout: int
    nargs: int
    ntypes: int
    types: list[str]
    identity: Any
    signature: None

    def __init__(self, ufunc: np.ufunc, module: str = "opskit") -> None:
        self._ufunc = ufunc
        self.__name__ = self.__qualname__ = ufunc.__name__
        self.__module__, self.__doc__ = module, ufunc.__doc__
        for name in _ATTRIBUTES:
            setattr(self, name, getattr(ufunc, name))
        self.__signature__ = getattr(ufunc, "__signature__", None)
        own = policy.OWN_ANSWERS.get(self.__name__, "")
        self._own_answers = own
        # Under other options, a tiny call finds its way to NumPy a microsecond later.
        self._forwarding = [DEFAULTS] * ("d" not in own and DEFAULTS.engine == "auto")
        self._tiny_scalars = {kind for kind in SCALARS if np.dtype(kind).char not in own}
        self._servers: dict[Key, Any] = {}
        self._replay: Any = None

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        options = current.get()
        if options in self._forwarding:
            own = self._own_answers
            for x in (*args, *keywords.values()) if keywords else args:
                if type(x) is ndarray:
                    if x.size > TINY or (own and x.dtype.char in own):
                        break
                elif type(x) not in self._tiny_scalars:
                    break
            else:
                return self._ufunc(*args, **keywords)

        if self._replay and (result := self._replay.attempt(args, keywords, options)) is not None:
            return result
        key = key_of(self._ufunc, args, keywords, options)
        if key is None:
            return self._call_in_general(args, keywords)
        server = self._servers.get(key)
        if server is self._ufunc:
            return server(*args, **keywords)
        if server and key[IS_PLAIN]:
            return self._call_plainly(server, args, keywords, options)
        result, server = dispatch(self._ufunc, args, keywords, options, server)
        self._remember(key, server)
        return result

    def _call_plainly(
        self, route: Any, args: tuple[Any, ...], keywords: dict[str, Any], options: Options
    ) -> Any:
        """A remembered call whose arguments need no reading, and whose results no wrapping."""
        outputs = given_outputs(self._ufunc, args, keywords) or (None,) * self.nout
        try:
            operands = route.operands(args, outputs)
        except REFUSALS:  # such as a Python int that the remembered loop cannot take
            return self._call_in_general(args, keywords)
        results = route.run(operands)
        if len(keywords) == ("out" in keywords):
            self._replay = route.replay_after(
                args[: self.nin], operands, outputs[0] is None, options
            )
        if not results[0].ndim:
            results = [result[()] for result in results]
        return results[0] if self.nout == 1 else tuple(results)

    def _remember(self, key: Key, server: Any) -> None:
        """`server` is NumPy's ufunc, a route, or None if neither may be counted on."""
        if len(self._servers) >= REMEMBERED_CALLS:
            self._servers.clear()
        if server is self._ufunc or (server and (server.plan.is_elastic or not key[IS_DENSE])):
            self._servers[key] = server

    def _call_in_general(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        adapter = adapter_for(args)
        if adapter and len(args) == self.nin and keywords.keys() <= {"dtype", "casting"}:
            result = adapter.call(self, args, keywords)
            if result is not NotImplemented:
                return result
        return dispatch(self._ufunc, args, keywords, current.get())[0]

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
        except LeftToNumPy:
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
