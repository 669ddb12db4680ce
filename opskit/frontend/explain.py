"""Says who would serve a call and why, without running it."""

from dataclasses import dataclass, replace
from functools import singledispatch
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from opskit.backends.cuda.arrays import wants_gpu
from opskit.containers import adapter_for
from opskit.frontend.arguments import Fallback, read_arguments
from opskit.frontend.gpu_dispatch import gpu_route
from opskit.frontend.methods import METHODS, outer_operands
from opskit.frontend.operators import Operator
from opskit.frontend.reduce import choose_reduction
from opskit.frontend.routing import REFUSALS, choose_route
from opskit.runtime.options import current

if TYPE_CHECKING:
    from opskit.ir.loops import Nest
    from opskit.runtime.elementwise import Plan
    from opskit.runtime.reduction import ReductionPlan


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
    from opskit.backends.cpu import elementwise as cpu
    from opskit.backends.cpu.codegen import tiled_nest
    from opskit.backends.cuda.elementwise import DevicePlan, StagedPlan

    if isinstance(plan, DevicePlan | StagedPlan):
        where = "that lie on" if isinstance(plan, DevicePlan) else "copied to and from"
        reason = f"{plan.size} elements {where} the GPU, {plan.grid.items} threads"
        return Explanation("cuda", reason, loop, plan.grid.nest, plan.grid.source)
    return _on_cpu(plan, loop, tiled_nest(), cpu.source_of(plan.graph))


def explain_reduction(plan: "ReductionPlan", loop: str) -> Explanation:
    from opskit.backends.cpu import reduction as cpu_reduction
    from opskit.backends.cpu.reduction_codegen import unit_nest
    from opskit.backends.cuda import reduction_codegen as grid_reduction
    from opskit.backends.cuda.reduction import GpuReductionPlan

    if isinstance(plan, GpuReductionPlan):
        reason = f"{plan.size} elements in {len(plan.passes)} passes on the GPU"
        nest = "\n".join(grid_reduction.subtree_nest().lines()[0])
        return Explanation(
            "cuda", reason, loop, nest, grid_reduction.source_of(plan.reduction, True)
        )
    return _on_cpu(plan, loop, unit_nest(), cpu_reduction.source_of(plan.reduction))


def _on_cpu(plan: "Plan | ReductionPlan", loop: str, nest: "Nest", source: str) -> Explanation:
    from opskit.backends.cpu import elementwise as cpu

    engine, threads = current.get().engine, cpu.thread_count(plan.thread_limit, plan.work)
    reason = f"{plan.size} elements on {threads} thread{'s' * (threads > 1)}, engine={engine!r}"
    if engine == "auto":
        engine = "parallel" if threads > 1 else "serial"
    return Explanation(engine, reason, loop, "\n".join(nest.lines()[0]), source)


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
    except Fallback as why:
        return Explanation("numpy", str(why))
    except REFUSALS as error:
        return Explanation("numpy", f"the call is left to NumPy to refuse: {error}")
    return explain_plan(route.plan, f"{route.name} {route.loop}")


@explain_call.register(MethodType)
def _explain_method(method: MethodType, /, *args: Any, **keywords: Any) -> Explanation:
    operator, name = method.__self__, method.__name__
    if not isinstance(operator, Operator) or name not in METHODS:
        return explain_call.dispatch(object)(method)
    try:
        if name == "outer":
            operands = outer_operands(operator._ufunc, args, keywords)
            return _explain_operator(operator, *operands, **keywords)
        if name != "reduce":
            raise Fallback(f"{name} goes in order")
        route, _ = choose_reduction(operator._ufunc, args, keywords)
    except Fallback as why:
        return Explanation("numpy", str(why))
    return explain_reduction(route.plan, f"{operator.__name__}.reduce {route.dtype}")
