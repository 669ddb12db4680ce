"""A short call that keeps recurring with one layout skips Python's planning, some 4 µs of it."""

import ctypes
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np

from opskit.backends.cpu import compilation, replay
from opskit.backends.cpu import elementwise as cpu
from opskit.backends.cpu import launcher as launch
from opskit.backends.cpu.codegen import tile_size
from opskit.backends.cpu.records import address_of, pool_address, record
from opskit.backends.cpu.threads import pool
from opskit.frontend.arguments import WANT_OUT_BY_NAME
from opskit.frontend.keys import SCALARS
from opskit.frontend.reports import report
from opskit.frontend.wrapping import wrap_results
from opskit.runtime.descriptor_fields import SIZE
from opskit.runtime.elementwise import Plan
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.options import Options
from opskit.runtime.sizes import size_class

# Beyond both the saving is lost, and one thread would hold the GIL too long.
MOST_ELEMENTS, MOST_WORK = 2**18, 250_000  # the latter in nanoseconds
_SOURCE = "from opskit.backends.cpu.replay import replay as work"


@cache
def compiled_replay() -> Any:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_size_t, ctypes.py_object)
    return prototype(compilation.function(_SOURCE))


def can_replay(
    plan: Plan,
    given: tuple[Any, ...],
    keywords: dict[str, Any],
    operands: list[Any],
    converted: Collection[int],
) -> bool:
    """`given` holds the caller's inputs and output. The inputs in `converted` slots were cast."""
    *inputs, out = given
    masked = "where" in keywords
    return (
        type(plan) is Plan
        and plan.is_direct
        and plan.graph.steps == 1
        and list(plan.graph.outputs) == [len(inputs)]  # a power by 2 has become a square
        and operands[len(inputs)].ndim > 0
        and (plan.size <= MOST_ELEMENTS or plan.work <= MOST_WORK)
        and len(plan.descriptor.fields) <= launch.MOST_FIELDS
        and not (masked and (out is None or keywords["where"] is not operands[-1]))
        # An array may change, also as an exponent. A scalar that overflows must warn each time.
        and all(
            np.isfinite(operands[slot]) if type(x) in SCALARS else slot not in converted
            for slot, x in enumerate(inputs)
        )
    )


class Replay:
    """For a plan that has just run on `operands`, which `can_replay` accepts."""

    def __init__(
        self,
        ufunc: np.ufunc,
        plan: Plan,
        given: tuple[Any, ...],
        keywords: dict[str, Any],
        operands: list[Any],
        options: Options,
    ) -> None:
        self._ufunc, self._setting = ufunc, (options, watches_underflow())
        self._inputs, self._masked, out = ufunc.nin, "where" in keywords, operands[ufunc.nin]
        self._with_out = None if ufunc in WANT_OUT_BY_NAME else ufunc.nargs  # arguments
        self._keywords = [each for each in keywords.items() if each[0] not in ("out", "where")]
        self._fresh = given[-1] is None and (out.shape, out.dtype, None, 0, out.strides)
        self._model = min(plan.graph.loads)
        self._model_shape = operands[self._model].shape
        self._scalars = [(i, x, operands[i]) for i, x in enumerate(given) if type(x) in SCALARS]
        kinds = [type(x) if isinstance(x, np.ndarray) else np.ndarray for x in given]
        self._wraps = any(kind is not np.ndarray for kind in kinds)
        self._subok = keywords.get("subok", True)
        kinds += [np.ndarray] * self._masked
        fields = plan.descriptor.fields[:]
        fields[SIZE] = out.size
        self._held = fields, kinds, [x.dtype for x in operands]  # the record holds their addresses
        parallel, tile = plan.thread_limit > 1, tile_size(plan.graph)
        gufunc = compilation.entries(cpu.source_of(plan.graph), "parallel" if parallel else "cpu")
        grain = int(pool().grain * size_class(plan.size) / plan.work) if parallel else 0
        values = {
            launch.SERIAL: gufunc["serial"],
            launch.PARALLEL: gufunc.get("parallel", 0),
            launch.TILE: tile,
            launch.GRAIN: max(tile, grain),
            replay.POOL: pool_address(),
            replay.LIMIT: plan.thread_limit,
            replay.OUTPUT: ufunc.nin,
            replay.OPERANDS: len(operands),
            replay.FIELDS: address_of(fields),
            replay.WORD_BYTES: 8 * len(fields),
        }
        layouts = [
            field
            for kind, x in zip(kinds, operands, strict=True)
            for field in (id(kind), id(x.dtype), x.ndim, *x.shape, *x.strides)
        ]
        overlaps = [field for each in plan.descriptor.overlaps(out.size) for field in each]
        self._record = record(values, replay.LAYOUTS, layouts + overlaps)
        self._address, self._run = address_of(self._record), compiled_replay()

    def attempt(self, args: tuple[Any, ...], keywords: dict[str, Any], options: Options) -> Any:
        """The result, or None if this is another kind of call."""
        has_out, count = "out" in keywords, self._inputs
        if (options, watches_underflow()) != self._setting:
            return None
        if len(keywords) != has_out + self._masked + len(self._keywords):
            return None
        for name, value in self._keywords:
            if name not in keywords or keywords[name] is not value:
                return None
        operands = given = (*args, keywords["out"]) if has_out else args
        if len(args) == count and not has_out and self._fresh:
            model = args[self._model]
            if not isinstance(model, np.ndarray) or model.shape != self._model_shape:
                return None
            operands, given = (*args, np.ndarray(*self._fresh)), (*args, None)
        elif len(args) != (count if has_out else self._with_out):
            return None
        for slot, scalar, converted in self._scalars:
            if args[slot] is not scalar:  # an equal one will not do: 0.0 == -0.0 == False
                return None
            operands = (*operands[:slot], converted, *operands[slot + 1 :])
        if self._masked:
            operands += (keywords.get("where"),)
        bits = self._run(self._address, operands)
        if bits == replay.DECLINED:
            return None
        if bits:
            report(self._ufunc.__name__, bits, options.zero_division)
        if self._wraps:
            return wrap_results(self._ufunc, given, [operands[count]], self._subok, True)
        return operands[count]
