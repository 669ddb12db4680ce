"""Which kind of plan a call needs: for the CPU, for device arrays, or staged to the GPU."""

from typing import Any

from opskit.backends.cpu.accumulation import CpuAccumulationPlan
from opskit.backends.cpu.elementwise import CpuPlan
from opskit.backends.cuda.accumulation import GpuAccumulationPlan
from opskit.backends.cuda.arrays import DeviceArray
from opskit.backends.cuda.elementwise import DevicePlan, StagedPlan
from opskit.ir.accumulation import Accumulation
from opskit.ir.graph import Graph
from opskit.runtime.accumulation import AccumulationPlan
from opskit.runtime.elementwise import Operands, Plan
from opskit.runtime.options import Options


def plan_for(
    graph: Graph, operands: Operands, options: Options, cost: float, order: Any = "K"
) -> Plan:
    on_host = StagedPlan if options.engine == "cuda" else CpuPlan
    kind = DevicePlan if DeviceArray in map(type, operands) else on_host
    return kind(graph, operands, options, cost, order)


def accumulation_plan_for(
    accumulation: Accumulation, views: Operands, axis: int, options: Options, cost: float
) -> AccumulationPlan:
    kind = GpuAccumulationPlan if options.engine == "cuda" else CpuAccumulationPlan
    return kind(accumulation, views, axis, options, cost)
