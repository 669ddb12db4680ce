"""A user's operator: it chooses a loop for each call, and its record gains that loop's kernel."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opskit.frontend.arguments import Args, Dtypes
from opskit.internals.lazy import cached_property
from opskit.internals.numba_internals import compiler_lock
from opskit.internals.numpy_internals import new_ufunc
from opskit.ir.builder import INT64, loop_of, native
from opskit.jit import foreign
from opskit.jit.calls import Calls
from opskit.jit.kernel import kernel_of
from opskit.jit.program import WEAK, Scalar
from opskit.jit.promotion import UINT64, dtype_of, is_weak
from opskit.jit.translation import Body, by_name, probe, translate
from opskit.kernels.primitives import Function
from opskit.kernels.record import Record, private_records

_serials = itertools.count(1)


def _dtypes(loop: str) -> Dtypes:
    """With NumPy's usual int64, which may be long and not long long."""
    return tuple(np.dtype(np.dtype(code).name) for code in loop.replace("->", ""))


def _operands(given: Sequence[Any]) -> Dtypes:
    """A Python number keeps its 64 bits. Beside a uint64, an int may need them all."""
    dtypes = [native(np.dtype(x)) for x in given]
    whole = UINT64 if UINT64 in dtypes else INT64
    return tuple(whole if x is int else dtype for x, dtype in zip(given, dtypes, strict=True))


def _asked(signature: Any, count: int) -> list[np.dtype | None]:
    listed = signature.replace("->", "") if isinstance(signature, str) else signature
    return [x if x is None else np.empty(0, x).dtype for x in listed or [None] * count]


def _unless_asked(dtypes: Dtypes, asked: Sequence[np.dtype | None]) -> Dtypes:
    return tuple(x if to is None else to for x, to in zip(dtypes, asked, strict=True))


class Definition:
    """`signatures` are loops such as "dd->d". With none, each call's dtypes make a loop.

    Of the `nin` operands, the last go to the parameters with these `names`.
    """

    def __init__(
        self,
        function: Function,
        signatures: tuple[str, ...],
        identity: complex | None,
        is_reorderable: bool,
        nin: int,
        names: tuple[str, ...] = (),
    ) -> None:
        self.function, self.name, self.signatures = function, function.__name__, signatures
        self.nin, self._names = nin, names
        self._loops: dict[tuple[object, ...], Dtypes] = {}
        self._bodies: list[Body] = []
        self._failures: list[foreign.Failure] = []
        self.record = Record(
            f"{self.name}#{next(_serials)}",
            neutral=(lambda dtype: 0) if is_reorderable else None,
            identity=identity,
            variant=self.variant,
        )
        private_records[self.record.name] = self.record
        self._variants = {self.record.name: self.record}

    @cached_property
    def _probed(self) -> tuple[int, bool]:
        body = probe(self.function, self.nin, self._names)
        return (len(body.results), body.is_pure) if body else (1, False)

    @property
    def nout(self) -> int:
        return len(self.signatures[0].partition("->")[2]) if self.signatures else self._probed[0]

    @property
    def is_pure(self) -> bool:
        """Numba's code may draw a random number, or print."""
        return all(body.is_pure for body in self._bodies) if self._bodies else self._probed[1]

    def ufunc(self, loops: tuple[Dtypes, ...], function: int = 0, data: bytes = b"") -> np.ufunc:
        """One of NumPy's. Without a `function` it is only for choosing a loop, or for refusing."""
        make = partial(new_ufunc, self.name, (self.nin, self.nout), loops, function, data)
        identity = self.record.identity
        # With either, NumPy takes several axes. It still goes through them in order.
        takes_axes = identity is not None or bool(self.record.neutral)
        with suppress(OverflowError, TypeError, ValueError):  # an infinity is no integer's identity
            return make(identity, takes_axes)
        return make(None, True)

    def _weak_positions(self, dtypes: Sequence[Any]) -> list[int]:
        """Of Python's numbers. A signature gives them its dtypes."""
        given = () if self.signatures else dtypes[: self.nin]
        return [at for at, x in enumerate(given) if isinstance(x, type)]

    def variant(self, dtypes: Sequence[Any]) -> str:
        return "#".join([self.record.name, *map(str, self._weak_positions(dtypes))])

    def compile_signatures(self) -> None:
        for loop in map(_dtypes, self.signatures):
            self._compile(loop[: self.nin], loop[self.nin :], loop)

    def _compile(self, inputs: Dtypes, outputs: Dtypes | None, given: Sequence[Any]) -> Dtypes:
        """The results' dtypes. `given` are the call's, for which the loop now has a kernel."""
        name, weak = self.variant(given), self._weak_positions(given)
        if (name, inputs, outputs) not in self._loops:
            operands = [
                Scalar(dtype, WEAK if at in weak and dtype.char in "lqLQdD" else "")
                for at, dtype in enumerate(inputs)
            ]
            with compiler_lock():
                self._add_kernel(name, operands, outputs)
        return self._loops[name, inputs, outputs]

    def _add_kernel(self, name: str, operands: list[Scalar], outputs: Dtypes | None) -> None:
        earlier = self._bodies[-1].exceptions if self._bodies else []
        as_numba, inputs = bool(self.signatures), tuple(x.dtype for x in operands)
        body = translate(self.function, operands, outputs, earlier, self._names, as_numba)
        if len(body.results) != self.nout:
            raise TypeError(f"give {self.name} signatures, which tell how many results it has")
        loop = loop_of(inputs, [x.dtype for x in body.results])
        kernel, results = kernel_of(name, loop, body, operands), _dtypes(loop)[self.nin :]
        self._bodies.append(body)
        self._failures += body.failures
        self.record.exceptions[:] = [
            (foreign.exception, (self._failures, make, *rest)) for make, rest in body.exceptions
        ]
        variant = self._variants.setdefault(name, replace(self.record, name=name, kernels={}))
        variant.kernels.setdefault(loop, kernel)
        private_records[name] = variant
        self._loops[name, inputs, outputs] = self._loops[name, inputs, results] = results

    def resolve(
        self,
        dtypes: Sequence[Any],
        *,
        signature: Any = None,
        casting: Any = "same_kind",
        reduction: bool = False,
    ) -> Dtypes:
        """As a ufunc's `resolve_dtypes`."""
        asked = _asked(signature, self.nin + self.nout)
        for dtype in (np.dtype(x) for x in (*dtypes[: self.nin], *asked) if x is not None):
            if dtype.kind not in "biufc" or dtype.char in "gG":
                raise TypeError(f"{self.name} has no loop for dtype {dtype}")
        if reduction:
            return self._reduction(dtypes[0], dtypes[1], asked[0])
        loop = self._choose(dtypes, asked, casting)
        self._compile(loop[: self.nin], loop[self.nin :], dtypes)
        return loop

    def _choose(self, dtypes: Sequence[Any], asked: list[Any], casting: Any) -> Dtypes:
        loops = tuple(map(_dtypes, self.signatures))
        if not loops:
            loops = (self._inferred(dtypes, asked, casting),)
            asked = list(*loops)
        rules: Any = {"signature": tuple(asked)} if any(x is not None for x in asked) else {}
        return self.ufunc(loops).resolve_dtypes(tuple(dtypes), casting=casting, **rules)

    def _inferred(self, dtypes: Sequence[Any], asked: list[Any], casting: Any) -> Dtypes:
        inputs = _unless_asked(_operands(dtypes[: self.nin]), asked[: self.nin])
        own = self._compile(inputs, None, dtypes)
        if (outputs := _unless_asked(own, asked[self.nin :])) != own:
            # As in NumPy, `dtype=` is also the dtype to compute in.
            inputs = tuple(outputs[0] if x == own[0] else x for x in inputs)
            inputs = _unless_asked(inputs, asked[: self.nin])
            for result, to in zip(self._compile(inputs, None, dtypes), outputs, strict=True):
                are_integers = result.kind in "iu" and to.kind in "iu"
                if not (
                    casting == "unsafe" or are_integers or np.can_cast(result, to, "same_kind")
                ):
                    raise TypeError(f"cannot cast the result of {self.name} from {result} to {to}")
        return _dtypes(loop_of(inputs, outputs))

    def _reduction(self, out: Any, terms: np.dtype, total: np.dtype | None) -> Dtypes:
        """A loop whose result can be its first operand."""
        if total is not None:
            second = None if self.signatures else total
            return self.resolve(
                (total, total, None), signature=(total, second, total), casting="unsafe"
            )
        first = np.result_type(terms, terms if out is None else out)
        result = self.resolve((first, terms, None))[2]
        loop = self.resolve((np.result_type(first, result),) * 2 + (None,))
        if loop[0] != loop[2]:
            raise TypeError(f"{self.name} cannot reduce {terms}: it takes {loop[0]} to {loop[2]}")
        return loop

    def inline(self, machine: Calls, args: Args) -> Any:
        """The operator's call in another body."""
        if not self.signatures:
            return machine.inline(self.function, *by_name(args, self._names), as_numba=False)
        dtypes = [type(dtype_of(x).type().item()) if is_weak(x) else dtype_of(x) for x in args]
        loop = self._choose((*dtypes, *[None] * self.nout), [], "same_kind")
        args = tuple(map(machine.cast, args, loop))
        result = machine.inline(self.function, *by_name(args, self._names), as_numba=True)
        results = machine.as_results(result, loop[self.nin :])
        return results if self.nout > 1 else results[0]
