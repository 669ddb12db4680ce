"""Says who would run a call and why, without running it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import singledispatch
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from opskit.backends.execution import Runner
from opskit.containers import adapter_for
from opskit.frontend.accumulate import plan_accumulate
from opskit.frontend.arguments import Args, Fallback, Keywords
from opskit.frontend.at import plan_at
from opskit.frontend.calls import plan_call
from opskit.frontend.jobs import Job
from opskit.frontend.methods import METHODS, outer_operands
from opskit.frontend.operators import Operator
from opskit.frontend.policy import is_small
from opskit.frontend.reduce import plan_reduce
from opskit.internals.numba_internals import GENERATED
from opskit.ir.builder import find_kernel
from opskit.ir.graph import Apply
from opskit.runtime.disk_cache import SOURCES
from opskit.runtime.elementwise import Plan
from opskit.runtime.options import current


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


def explain_plan(plan: Plan | Runner, loop: str) -> Explanation:
    engine, reason, nest, source = plan.describe()
    for module in re.findall(rf"^from ({GENERATED}\S+)", source, re.MULTILINE):  # users' bodies
        source += f"\n\n# {module}\n{SOURCES[module]}"
    nodes = plan.graph.nodes if isinstance(plan, Plan) else ()
    notes = (find_kernel(x.name, x.loop).host_only for x in nodes if isinstance(x, Apply))
    return Explanation(engine, "; ".join([reason, *filter(None, notes)]), loop, nest, source)


def explain(op: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Say who runs `op(*args, **kwargs)` and why. It leaves the arguments as they were.

    For an operator, that is the engine, the loop and the kernel's source; nothing is compiled.
    A function or method, fused or not, is run several times on copies. The report then has its
    plain and its fused time, and its costliest lines.
    """
    return explain_call.dispatch(type(op))(op, *args, **kwargs)  # with no frame of functools


@singledispatch
def explain_call(function: Any, /, *args: Any, **keywords: Any) -> Explanation:
    """Each kind of callable registers how it is explained."""
    raise TypeError(
        f"explain takes one of opskit's operators, or a Python function, not {function!r}"
    )


def _explain_planned(
    plan: Callable[..., Any], operator: Operator, args: Args, keywords: Keywords
) -> Explanation:
    try:
        call = plan(operator, args, keywords, current.get())
    except Fallback as why:
        return Explanation("numpy", str(why))
    return explain_plan(call.plan, call.label)


@explain_call.register(Operator)
def _explain_operator(operator: Operator, /, *args: Any, **keywords: Any) -> Explanation:
    operator, args, keywords = operator._with_defaults(args, keywords)
    adapter = adapter_for(args)
    if adapter and any(map(adapter.is_plain, args)):
        # How the library aligns them does not bear on the kernel.
        arrays = [adapter.bare(x) for x in args]
        size = max(x.size for x in arrays if type(x) is np.ndarray)
        flat = [np.zeros(size, x.dtype) if type(x) is np.ndarray and x.ndim else x for x in arrays]
        inner = explain_call(operator, *flat, **keywords)
        return replace(inner, reason=f"{inner.reason}, for the bare arrays or one chunk")
    if is_small(args, keywords, current.get(), operator._limits, operator._own_bits):
        size = max((x.size for x in args if type(x) is np.ndarray), default=1)
        return Explanation("numpy", f"{size} elements are too few to gain")
    return _explain_planned(plan_call, operator, args, keywords)


@explain_call.register(Job)
def _explain_job(job: Job, /) -> Explanation:
    engine, reason, nest, source = job.plan.describe()
    return Explanation(engine, reason, job.label, nest, source)


@explain_call.register(MethodType)
def _explain_method(method: MethodType, /, *args: Any, **keywords: Any) -> Explanation:
    operator, name = method.__self__, getattr(method, "__name__", "")
    if not isinstance(operator, Operator):
        return explain_call.dispatch(FunctionType)(method, *args, **keywords)
    if name not in METHODS:
        return explain_call.dispatch(object)(method)
    if name == "reduce":
        return _explain_planned(plan_reduce, operator, args, keywords)
    if name == "accumulate":
        return _explain_planned(plan_accumulate, operator, args, keywords)
    if name == "at":
        return _explain_planned(plan_at, operator, args, keywords)
    if name != "outer":
        return Explanation("numpy", f"{name} goes in order")
    try:
        return _explain_operator(operator, *outer_operands(operator, args, keywords), **keywords)
    except Fallback as why:
        return Explanation("numpy", str(why))
