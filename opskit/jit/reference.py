"""What a user's operator has in place of NumPy's ufunc: for refusals, overrides and order.

It makes a real ufunc for each loop, so NumPy itself runs `accumulate`, `reduceat`, `at` and a
`reduce` that goes in order, and words their errors.
"""

import operator
from collections.abc import Sequence
from functools import cache, partial, update_wrapper
from typing import Any

import numpy as np

from opskit.backends.cpu.ufunc_loop import noted, ufunc_loop
from opskit.frontend.arguments import WEAK, Args, Dtypes, Keywords, overrides, read_arguments
from opskit.frontend.call_graph import Input, call_graph
from opskit.frontend.operators import Operator
from opskit.frontend.reports import report
from opskit.jit.definition import Definition
from opskit.kernels.primitives import Function
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.options import current

_PARAMETERS = {
    "reduce": ("array", "axis", "dtype", "out", "keepdims", "initial", "where"),
    "accumulate": ("array", "axis", "dtype", "out"),
    "reduceat": ("array", "indices", "axis", "dtype", "out"),
}


def _running(definition: Definition, name: str, loop: Dtypes, underflow: bool) -> np.ufunc:
    inputs = tuple(Input(dtype, False) for dtype in loop[: definition.nin])
    graph = call_graph(name, loop, inputs, loop[definition.nin :], False, underflow)
    return definition.ufunc((loop,), *ufunc_loop(graph))


def _flat(operands: Sequence[Any]) -> list[Any]:
    return [y for x in operands for y in (x if type(x) is tuple else (x,))]


def _method(name: str) -> Function:
    def run(self: "Reference", /, *args: Any, **keywords: Any) -> Any:
        return self._run(name, *args, **keywords)

    run.__name__ = name  # for the message of a refusal on the GPU
    return run


def form(op: Any, count: int, names: tuple[str, ...]) -> Operator:
    """The operator of `count` first parameters, and those named. The other defaults are constants.

    Pickles name this function.
    """
    forms, whole = op._reference._forms, op._reference.definition
    if (count, names) not in forms:
        places = [*range(count), *map(op._reference._parameters.index, names)]
        if whole.signatures and max(places) >= whole.nin:
            raise TypeError(f"the signatures of {whole.name} have no dtype for {names[-1]}")
        loops = tuple("".join(x[at] for at in places) + x[whole.nin :] for x in whole.signatures)
        made = Reference(
            Definition(whole.function, loops, None, False, len(places), names)
        ).operator
        made._has_defaults, made._pickled = False, lambda: (form, (op, count, names))
        forms[count, names] = made
    return forms[count, names]


class Reference:
    def __init__(self, definition: Definition) -> None:
        self.definition, self.identity = definition, definition.record.identity
        self.__name__, self.types = definition.name, list(definition.signatures)
        made = definition.record.name, (definition.nin, None), definition.resolve, self
        self.operator, function = Operator(*made), definition.function
        self._running = cache(partial(_running, definition))
        update_wrapper(self.operator, function, updated=())
        del self.operator.__signature__  # which is then the function's
        self.operator.__qualname__ = function.__qualname__.removesuffix("._by_value")
        if hasattr(np, self.__name__) or hasattr(operator, self.__name__):
            self.operator._unmistakable = Operator(*made)
        self.operator._has_defaults = bool(function.__defaults__ or function.__kwdefaults__)
        self._forms: dict[tuple[int, tuple[str, ...]], Operator] = {}
        code = function.__code__
        self._parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    def with_defaults(self, args: Args, keywords: Keywords) -> tuple[Operator, Args, Keywords]:
        """A call that leaves parameters out, or names them, is one of another operator."""
        count = min(len(args), self.definition.nin)
        names = tuple(x for x in self._parameters[count:] if x in keywords)
        if not names and count in (0, self.definition.nin):
            return self.operator, args, keywords
        operands = *args[:count], *(keywords[x] for x in names), *args[count:]
        rest = {name: x for name, x in keywords.items() if name not in names}
        return form(self.operator, count, names), operands, rest

    @property
    def nout(self) -> int:
        return self.definition.nout

    @property
    def is_pure(self) -> bool:
        return self.definition.is_pure

    def _run(self, method: str, /, *args: Any, **keywords: Any) -> Any:
        definition, nin, names = self.definition, self.definition.nin, _PARAMETERS.get(method)
        if names:
            keywords |= dict(zip(names, args, strict=False))
            args = tuple(keywords.pop(x) for x in names[: names.index("axis")] if x in keywords)
        elif method == "__call__" and args[nin:] and "out" not in keywords:
            args, keywords["out"] = (
                args[:nin],
                (*args[nin:], *[None] * (nin + self.nout - len(args))),
            )
        counts = {"__call__": nin, "at": nin + 1, "outer": 2, "reduceat": 2}
        fits = method == "__call__" or (self.nout == 1 and nin in (2, 1 if method == "at" else 2))
        if not fits or len(args) != counts.get(method, 1):
            return getattr(definition.ufunc(()), method)(*args, **keywords)  # which refuses
        if any(map(overrides, _flat((*args, *keywords.values())))):
            return self._override(method, args, keywords)
        if names:
            name, loop = definition.record.name, self._reduction(args[0], keywords)
            keywords["dtype"] = loop[0]
        else:
            name, loop, args = self._call(method, args, keywords)
            keywords.pop("dtype", None)
            keywords |= {} if method == "at" else {"signature": loop}
        ufunc, noted.flags = self._running(name, loop, watches_underflow()), 0
        result = getattr(ufunc, method)(*args, **keywords)
        if noted.flags:
            report(name, noted.flags, current.get().zero_division)
        return result

    __call__ = _method("__call__")
    outer = _method("outer")
    at = _method("at")
    reduce = _method("reduce")
    accumulate = _method("accumulate")
    reduceat = _method("reduceat")

    def _reduction(self, terms: Any, keywords: Keywords) -> Dtypes:
        out, signature = _flat([keywords.get("out")])[0], (keywords.get("dtype"), None, None)
        dtypes = getattr(out, "dtype", None), np.asarray(terms).dtype, None
        return self.definition.resolve(dtypes, signature=signature, reduction=True)

    def _call(self, method: str, args: Args, keywords: Keywords) -> tuple[str, Dtypes, Args]:
        """The kernel's name and loop, and the arguments with Python's numbers in that loop."""
        definition = self.definition
        indices, inputs = (args[1:2], args[::2]) if method == "at" else ((), args)
        call = read_arguments(definition.nin, self.nout, inputs, keywords)
        loop = definition.resolve(call.dtypes, **call.rules)
        pairs = zip(inputs, loop, strict=False)
        first, *rest = (np.asarray(x, to) if type(x) in WEAK else x for x, to in pairs)
        return definition.variant(call.dtypes), loop, (first, *indices, *rest)

    def _override(self, method: str, args: Args, keywords: Keywords) -> Any:
        """NumPy's protocol: subclasses come before their bases, and otherwise the leftmost."""
        if (out := keywords.get("out")) is not None:
            keywords["out"] = tuple(_flat([out]))
        takers = {type(x): x for x in _flat((*args, *keywords.values())) if overrides(x)}
        for kind in sorted(takers, key=lambda kind: sum(issubclass(x, kind) for x in takers)):
            if (take := kind.__array_ufunc__) is None:
                raise TypeError(f"operand {kind.__name__!r} does not support ufuncs")
            result = take(takers[kind], self.operator._unmistakable, method, *args, **keywords)
            if result is not NotImplemented:
                return result
        names = ", ".join(kind.__name__ for kind in takers)
        raise TypeError(f"__array_ufunc__ of {names} returned NotImplemented for {self.__name__}")
