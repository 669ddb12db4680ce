"""Says who would serve a call and why, without running it."""

from dataclasses import dataclass, replace
from functools import singledispatch
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.containers import adapter_for
from opskit.frontend.arguments import LeftToNumPy, read_arguments
from opskit.frontend.dispatch import REFUSALS, choose_route
from opskit.frontend.gpu_dispatch import gpu_route
from opskit.frontend.operands import wants_gpu
from opskit.frontend.operators import Operator
from opskit.frontend.options import current

if TYPE_CHECKING:
    from opskit.frontend.plan import Plan


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a call would run. Print it, or read its fields."""

    engine: str  # "numpy", or the engine that runs opskit's kernel
    reason: str
    loop: str = ""
    nest: str = ""
    source: str = ""

    def __repr__(self) -> str:
        parts = [f"engine: {self.engine} ({self.reason})"]
        parts += [f"loop: {self.loop}"] * bool(self.loop)
        parts += [f"\nloop nest:\n{self.nest}", f"\nsource:\n{self.source}"] * bool(self.source)
        return "\n".join(parts)

    def __contains__(self, text: str) -> bool:
        return text in repr(self)


def explain_plan(plan: "Plan", loop: str) -> Explanation:
    from opskit.compiler.tiled import tile_size, tiled_nest
    from opskit.frontend.gpu_plans import DevicePlan, StagedPlan
    from opskit.targets import cpu

    if isinstance(plan, DevicePlan | StagedPlan):
        where = "that lie on" if isinstance(plan, DevicePlan) else "copied to and from"
        reason = f"{plan.size} elements {where} the GPU, {plan.grid.items} threads"
        return Explanation("cuda", reason, loop, plan.grid.nest, plan.grid.source)
    engine, threads = current.get().engine, cpu.thread_count(plan.thread_limit, plan.work)
    reason = f"{plan.size} elements on {threads} thread{'s' * (threads > 1)}, engine={engine!r}"
    if engine == "auto":
        engine = "parallel" if threads > 1 else "serial"
    nest = "\n".join(tiled_nest(tile_size(plan.graph)).lines()[0])
    return Explanation(engine, reason, loop, nest, cpu.source_of(plan.graph))


@singledispatch
def explain_call(function: Any, /, *args: Any, **keywords: Any) -> Explanation:
    """Each kind of callable registers how it is explained."""
    raise TypeError(f"explain takes one of opskit's operators or functions, not {function!r}")


@explain_call.register(Operator)
def _explain_operator(operator: Operator, /, *args: Any, **keywords: Any) -> Explanation:
    ufunc, options = operator._ufunc, current.get()
    adapter = adapter_for(args)
    if adapter and any(map(adapter.is_plain, args)):
        # How the library aligns them does not bear on the kernel.
        arrays = [adapter.bare(x) for x in args]
        size = max(x.size for x in arrays if type(x) is np.ndarray)
        flat = [np.zeros(size, x.dtype) if type(x) is np.ndarray and x.ndim else x for x in arrays]
        inner = explain_call(operator, *flat, **keywords)
        return replace(inner, reason=f"{inner.reason}, for the bare arrays or one chunk")
    if wants_gpu(options, args, keywords):
        route, _ = gpu_route(ufunc, args, keywords, options)
        return explain_plan(route.plan, f"{route.name} {route.loop}")
    try:
        route = choose_route(ufunc, read_arguments(ufunc, args, keywords), options)
    except LeftToNumPy as why:
        return Explanation("numpy", str(why))
    except REFUSALS as error:
        return Explanation("numpy", f"the call is left to NumPy to refuse: {error}")
    return explain_plan(route.plan, f"{route.name} {route.loop}")


def explain(op: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which engine and loop `op(*args, **kwargs)` would run and why, with the kernel's source.

    Nothing is compiled or written.
    """
    return explain_call(op, *args, **kwargs)
