"""Sends a ufunc call the shortest way that is known for it."""

from typing import Any

import numpy as np

from opskit.containers import adapter_for
from opskit.frontend import policy
from opskit.frontend.arguments import read_mask
from opskit.frontend.dispatch import dispatch
from opskit.frontend.keys import IS_DENSE, IS_PLAIN, SCALARS, Key, given_outputs, key_of, outline_of
from opskit.frontend.routing import REFUSALS, warn_of_unset_outputs
from opskit.frontend.wrapping import wrap_results
from opskit.runtime.options import DEFAULTS, Options, current

ndarray = np.ndarray
TINY = 90  # two such operands broadcast to fewer elements than policy.SMALLEST_GAIN
REMEMBERED_CALLS = 1024
FORWARDS_PER_OUTLINE = 16  # so that one which never recurs costs little


class Caller:
    """In the order of their cost: a tiny call, the last one again, a known key, and any other."""

    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc, self.nin, self.nout = ufunc, ufunc.nin, ufunc.nout
        own = policy.OWN_ANSWERS.get(ufunc.__name__, "")
        self._own_answers = own
        # Under other options, a tiny call finds its way to NumPy a microsecond later.
        self._forwarding = [DEFAULTS] * ("d" not in own and DEFAULTS.engine == "auto")
        self._tiny_scalars = {kind for kind in SCALARS if np.dtype(kind).char not in own}
        self._servers: dict[Key, Any] = {}
        # The last call, to be recognised without a key: a kernel's, or one that NumPy served.
        self._replay: Any = None
        self._outline: list[Any] | None = None
        self._forwards = 0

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

        if replay := self._replay:
            if (result := replay.attempt(args, keywords, options)) is not None:
                return result
            self._replay = None
        if self._outline:
            if self._outline == outline_of(args, keywords, options):
                return self._ufunc(*args, **keywords)
            self._outline = None
        key = key_of(self._ufunc, args, keywords, options)
        if key is None:
            return self._call_in_general(args, keywords)
        server = self._servers.get(key)
        if server is self._ufunc:
            self._forwards += 1
            if self._forwards % FORWARDS_PER_OUTLINE == 0:
                outline = outline_of(args, keywords, options)
                self._outline = None if any(part is None for part in outline) else outline
            return server(*args, **keywords)
        if not server:
            result, server = dispatch(self._ufunc, args, keywords, options)
            self._remember(key, server)
            return result
        replay = server.replay
        if replay and (result := replay.attempt(args, keywords, options)) is not None:
            self._replay = replay
            return result
        return self._call_again(server, key[IS_PLAIN], args, keywords, options)

    def _call_again(
        self,
        route: Any,
        is_plain: bool,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        options: Options,
    ) -> Any:
        """A remembered call, whose arguments need no checking."""
        outputs = given_outputs(self._ufunc, args, keywords)
        given = (*args[: self.nin], *outputs, *[None] * (self.nout - len(outputs)))
        bare = given
        if not is_plain:
            bare = tuple([np.asarray(x) if isinstance(x, ndarray) else x for x in given])
        try:
            mask = read_mask(keywords["where"]) if "where" in keywords else None
            operands = route.operands(bare, bare[self.nin :], mask)
        except REFUSALS:  # such as a Python int that the remembered loop cannot take
            return self._call_in_general(args, keywords)
        if mask is not None:
            warn_of_unset_outputs(outputs, keywords)
        results = route.run(operands)
        route.note_repeat(self._ufunc, given, keywords, operands, options)
        if not is_plain:
            return wrap_results(self._ufunc, given, results, keywords.get("subok", True), True)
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
