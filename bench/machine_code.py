"""Reads a kernel's cost from the GPU's machine code, as `nvdisasm` prints it. Nothing is run.

The path that is counted is the shortest one through the block with most loads and through every
store. So it is that of ordinary numbers, which raise no floating-point exception.
"""

import heapq
import re
import shutil
import subprocess
import tempfile
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+ )?\s*(\S+)([^;]*);", re.MULTILINE)
_JUMPS = "BRA", "EXIT", "RET"


class Instruction(NamedTuple):
    is_guarded: bool
    opcode: str
    operands: str

    def moves_float32(self, opcode: str) -> bool:
        """The descriptor's fields are wider, and the error flags narrower."""
        name, *parts = self.opcode.split(".")
        return name == opcode and not {"64", "128", "U8", "S8", "U16"} & set(parts)


class Cost(NamedTuple):
    instructions: float  # for an element, with its share of those outside the loop
    in_flight: int  # loads that a thread starts before it uses the first
    registers: int
    divides: bool  # integers, on the counted path


def disassemble(code: bytes) -> str:
    if not (program := shutil.which("nvdisasm")):
        files = metadata.files("nvidia-cuda-nvdisasm") or ()
        program = str(next(x for x in files if x.stem == "nvdisasm").locate())
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(code)
        return subprocess.run([program, path], check=True, capture_output=True, text=True).stdout


class Program:
    def __init__(self, text: str) -> None:
        self.code, labels = list[Instruction](), {}
        for label, guard, opcode, operands in _LINE.findall(text):
            if label:
                labels[label] = len(self.code)
            else:
                self.code.append(Instruction(bool(guard), opcode, operands))
        self.following: list[list[int]] = []
        for at, (is_guarded, opcode, operands) in enumerate(self.code):
            name, targets = opcode.partition(".")[0], re.findall(r"\.L\w+", operands)
            goes_on = name not in _JUMPS or is_guarded or "," in operands
            jumps = [labels[x] for x in targets if name == "BRA"]
            self.following.append(jumps + [at + 1] * (goes_on and at + 1 < len(self.code)))

    def path(self, start: int, ends: set[int]) -> list[int]:
        """The fewest instructions from `start` up to one of `ends`, which is left out."""
        queue, before = [(1, at, start) for at in self.following[start]], {}
        while queue:
            length, at, previous = heapq.heappop(queue)
            if at in before:
                continue
            before[at] = previous
            if at in ends:
                found = [before[at]]
                while found[-1] != start:
                    found.append(before[found[-1]])
                return found[::-1]
            for following in self.following[at]:
                heapq.heappush(queue, (length + 1, following, at))
        raise ValueError("the machine code has no such path")

    def busiest_loads(self) -> list[int]:
        """The loads of the stretch of straight code that has most."""
        stretches: list[list[int]] = [[]]
        targets = {to for at, each in enumerate(self.following) for to in each if to != at + 1}
        for at, instruction in enumerate(self.code):
            stretches += [[]] if at in targets else []
            stretches[-1] += [at] * instruction.moves_float32("LDG")
            stretches += [[]] if self.following[at] != [at + 1] else []
        return max(stretches, key=len)

    def in_flight(self, path: list[int]) -> int:
        pending, most = set[str](), 0
        for instruction in (self.code[at] for at in path):
            registers = re.findall(r"\bR\d+", instruction.operands)
            if pending & set(registers):
                pending = set()
            if instruction.moves_float32("LDG"):
                pending.add(registers[0])
                most = max(most, len(pending))
        return most


def cost_of(text: str, elements: float, reduces: bool) -> Cost:
    """Of a float32 kernel, each of whose threads takes so many `elements`."""
    entry = re.search(r"index@\((\S*gufunc\S*)\)", text)[1]  # its helpers stand beside it
    registers = re.search(rf"REGCOUNT[^@]*@\({entry}\)\s+\S+\s+\.word\s+0x(\w+)", text)[1]
    program = Program(text.partition(f"\n.text.{entry}:")[2].partition(".section")[0])
    code, first = program.code, program.busiest_loads()[0]
    stores = [at for at, x in enumerate(code) if x.moves_float32("STG") and not reduces]
    stops = [first, *stores, first]
    turn = [at for start, end in pairwise(stops) for at in program.path(start, {end})]
    exits = {at for at, x in enumerate(code) if x.opcode == "EXIT"}
    once = program.path(0, {first}) + program.path(first, exits)
    taken = len(stores) or sum(code[at].moves_float32("LDG") for at in turn)
    outside = len(set(once) - set(turn))
    # An integer division is a call, or starts from a float's reciprocal.
    divides = any(re.match(r"CALL|I2F.*\.RP", code[at].opcode) for at in turn)
    return Cost(
        len(turn) / taken + outside / elements, program.in_flight(turn), int(registers, 16), divides
    )
