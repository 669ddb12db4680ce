"""Which kind of plan a call needs: for the processor, for device arrays, or staged to the GPU."""

from typing import Any

from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.elementwise import DevicePlan, StagedPlan
from opskit.backends.cuda.producers import Shape
from opskit.backends.cuda.reduction import DeviceReductionPlan, StagedReductionPlan
from opskit.ir.graph import Graph
from opskit.runtime.elementwise import Operands, Plan
from opskit.runtime.options import Options
from opskit.runtime.reduction import ReductionPlan


def plan_for(
    graph: Graph, operands: Operands, options: Options, cost: float, order: Any = "K"
) -> Plan:
    on_host = StagedPlan if options.engine == "cuda" else Plan
    kind = DevicePlan if DeviceArray in map(type, operands) else on_host
    return kind(graph, operands, options, cost, order)


def reduction_plan_for(
    graph: Graph,
    name: str,
    operands: Operands,
    axes: Shape,
    options: Options,
    cost: float,
    **manner: Any,
) -> ReductionPlan:
    on_host = StagedReductionPlan if options.engine == "cuda" else ReductionPlan
    kind = DeviceReductionPlan if DeviceArray in map(type, operands) else on_host
    return kind(graph, name, operands, axes, options, cost, **manner)
