"""A short call that keeps recurring with one layout skips Python's planning, some 4 µs of it."""

import ctypes
from functools import cache
from typing import Any

import numpy as np

from opskit.compiler import launch, replay
from opskit.compiler.tiled import tile_size
from opskit.compiler.words import SIZE
from opskit.frontend.keys import SCALARS
from opskit.frontend.reports import report
from opskit.plans.elementwise import Plan
from opskit.plans.error_state import watches_underflow
from opskit.plans.options import Options
from opskit.plans.sizes import size_class
from opskit.targets import cpu, native
from opskit.targets.records import address_of, pool_address, record
from opskit.targets.threads import pool

MOST_ELEMENTS = 2**18  # beyond it the saving is lost, and one thread would hold the GIL too long
_SOURCE = "from opskit.compiler.replay import replay as work"


@cache
def compiled_replay() -> Any:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_size_t, ctypes.py_object)
    return prototype(native.function(_SOURCE))


def can_replay(plan: Plan, inputs: tuple[Any, ...], operands: list[Any]) -> bool:
    """`operands` are what the `inputs` were converted to, and then the output."""
    return (
        type(plan) is Plan
        and plan.is_direct
        and len(plan.graph.outputs) == plan.graph.steps == 1
        and len(operands) == len(inputs) + 1  # a power by 2 has become a square
        and operands[-1].ndim > 0
        and plan.size <= MOST_ELEMENTS
        and len(plan.descriptor.words) <= launch.MOST_WORDS
        # An array may change, also as an exponent. A scalar that overflows must warn each time.
        and all(
            np.isfinite(new) if type(old) in SCALARS else old is new and new.ndim
            for old, new in zip(inputs, operands, strict=False)
        )
    )


class Replay:
    """For a plan that has just run on `operands`, the last of which it allocated if `fresh`."""

    def __init__(
        self,
        name: str,
        plan: Plan,
        inputs: tuple[Any, ...],
        operands: list[Any],
        fresh: bool,
        options: Options,
    ) -> None:
        out = operands[-1]
        self._name, self._setting = name, (options, watches_underflow())
        self._fresh = fresh and (out.shape, out.dtype, None, 0, out.strides)
        self._inputs, self._model = len(inputs), min(plan.graph.loads)
        self._model_shape = operands[self._model].shape
        self._scalars = [
            (slot, x, operands[slot]) for slot, x in enumerate(inputs) if x is not operands[slot]
        ]
        words = plan.descriptor.words[:]
        words[SIZE] = out.size
        self._held = words, [x.dtype for x in operands]  # the record holds their addresses
        parallel, tile = plan.thread_limit > 1, tile_size(plan.graph)
        gufunc = native.entries(cpu.source_of(plan.graph), "parallel" if parallel else "cpu")
        grain = int(pool().grain * size_class(plan.size) / plan.work) if parallel else 0
        fields = {
            launch.SERIAL: gufunc["serial"],
            launch.PARALLEL: gufunc.get("parallel", 0),
            launch.TILE: tile,
            launch.GRAIN: max(tile, grain),
            replay.POOL: pool_address(),
            replay.LIMIT: plan.thread_limit,
            replay.NDARRAY: id(np.ndarray),
            replay.OPERANDS: len(operands),
            replay.WORDS: address_of(words),
            replay.WORD_BYTES: 8 * len(words),
        }
        layouts = [word for x in operands for word in (id(x.dtype), x.ndim, *x.shape, *x.strides)]
        overlaps = [word for each in plan.descriptor.overlaps(out.size) for word in each]
        self._record = record(fields, replay.LAYOUTS, layouts + overlaps)
        self._address, self._run = address_of(self._record), compiled_replay()

    def attempt(self, args: tuple[Any, ...], keywords: dict[str, Any], options: Options) -> Any:
        """The result, or None if this is another kind of call."""
        if (options, watches_underflow()) != self._setting or len(args) < self._inputs:
            return None
        for slot, given, converted in self._scalars:
            if args[slot] is not given:  # an equal one will not do: 0.0 == -0.0 == False
                return None
            args = (*args[:slot], converted, *args[slot + 1 :])
        if keywords:
            if len(keywords) > 1 or len(args) != self._inputs:
                return None
            args += (keywords.get("out"),)
        elif len(args) == self._inputs:
            model = args[self._model]
            if not self._fresh or type(model) is not np.ndarray or model.shape != self._model_shape:
                return None
            args += (np.ndarray(*self._fresh),)
        bits = self._run(self._address, args)
        if bits > 0:
            report(self._name, bits, options.zero_division)
        return None if bits == replay.DECLINED else args[-1]
