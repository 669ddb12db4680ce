"""Accumulations on the GPU: a thread for each chain, and neighbouring threads for neighbours."""

from functools import lru_cache
from typing import Any

from opskit.backends import memory
from opskit.backends.cuda import device_memory
from opskit.backends.cuda.arrays import DeviceArray, cuda
from opskit.backends.cuda.codegen import Form, GridSource, grid_nest, grid_prefix
from opskit.backends.cuda.launcher import Call, Listener, PendingFlags, as_one_call
from opskit.ir.accumulation import OUT, RUNNING, Accumulation
from opskit.ir.loops import Nest
from opskit.ir.source import HEADER, name_of, type_name
from opskit.kernels.primitives import div
from opskit.runtime.accumulation import FIELDS, INNER, LENGTH, START, AccumulationPlan
from opskit.runtime.elementwise import Description, Operands
from opskit.runtime.layouts import layout_of


def _chain_nest() -> Nest:
    return Nest(grid_nest(1, True).statements + Nest.over("row", "length").statements)


class GridAccumulationSource(GridSource):
    def __init__(self, accumulation: Accumulation, aligned: bool) -> None:
        super().__init__(accumulation.step, Form(masked=True, aligned=aligned))
        self.kind = type_name(self.arrays.pop(RUNNING))

    def text(self) -> str:
        out, ((_, result),) = self.out, self.graph.stores
        *chains, rows = _chain_nest().without("block").without("thread").statements
        with out.block(HEADER):
            self._prologue()
            out.line(f"shape = prefix + 8 * (len(descriptor) - {FIELDS})")
            for name, at in {"length": LENGTH, "inner": INNER}.items():
                out.line(f"{name} = {out.call(memory.field, 'shape', at)}")
            out.line("errors0 = np.uint8(0)")
            with out.loops(Nest(tuple(chains))):
                out.line(
                    f"first = index + {out.call(div, 'index', 'inner')} * (length - 1) * inner"
                )
                start = out.call(device_memory.load_aligned, f"shape + {8 * START}", self.kind)
                out.line(f"running = {start}")
                with out.loops(Nest((rows,))):
                    out.line("index = first + row * inner")
                    self.element.compute(self._read, "", slow_path=True)
                    self.element.note_errors("errors")
                    out.line(f"running = {name_of(result)}")
                    self._store(OUT, result)
            self._report([0])
        return out.text()

    def _read(self, slot: int, _: str) -> str:
        return "running" if slot == RUNNING else self._load(slot, "index")


@lru_cache(1024)
def source_of(accumulation: Accumulation, aligned: bool) -> str:
    return GridAccumulationSource(accumulation, aligned).text()


class GpuAccumulationPlan(AccumulationPlan):
    """Host arrays are copied to the device whole."""

    def describe(self) -> Description:
        reason = f"{self.size} elements on the GPU, a thread for each of {self.chains} chains"
        nest = "\n".join(_chain_nest().lines()[0])
        return "cuda", reason, nest, source_of(self.accumulation, True)

    def run(self, operands: Operands) -> bytes:
        if type(operands[OUT]) is DeviceArray:
            flags = Listener(self.options, self.accumulation.step).flags()
            return as_one_call(operands, self._queue, operands, flags)
        stream = cuda.stream()
        source, target = (
            DeviceArray(stream.numba_array(x.shape, x.dtype, x.strides)) for x in operands
        )
        stream.upload(source.address, operands[0])
        errors = as_one_call([], self._queue, [source, target], bytearray())
        stream.download(operands[OUT], target.address)
        return errors

    def _queue(self, call: Call, operands: list[Any], flags: PendingFlags | None) -> PendingFlags:
        views = list(map(layout_of, operands))
        source = source_of(self.accumulation, all(x.aligned for x in operands))
        fields = self.descriptor.bind(views) + self.fields()
        call.stream.launch(source, [grid_prefix(self.chains)], fields, 1, flags)
        call.used(operands, [OUT])
        return b"" if flags is None else flags
