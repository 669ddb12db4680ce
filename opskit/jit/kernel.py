"""Makes a record's kernel of a typed body.

Its module is named after its text, so that an edited constant or helper makes another kernel.
"""

import sys
from collections.abc import Sequence
from functools import reduce
from operator import or_
from types import ModuleType

from opskit.internals.numba_internals import GENERATED
from opskit.ir.builder import find_kernel
from opskit.ir.graph import Apply
from opskit.jit.codegen import BodyWriter, Form, divides_in_simd
from opskit.jit.lockstep import LockstepWriter
from opskit.jit.program import Block, Scalar, blocks_of
from opskit.jit.translation import Body
from opskit.kernels.record import FLOATS, INTEGERS, Kernel
from opskit.runtime import disk_cache

TURNS = 30  # a guess at how often a loop runs
MIN_COST = 0.3  # ns for an operation
TRANSCENDENTAL = 25  # simple operations, which take about as long in SIMD code


def _load(source: str) -> ModuleType:
    """The key also covers the modules that the source imports."""
    name = f"{GENERATED}.body_{disk_cache.key_of(source)}"
    if name not in sys.modules:
        module, disk_cache.SOURCES[name] = ModuleType(name), source
        exec(compile(source, "<opskit kernel>", "exec"), vars(module))
        sys.modules[name] = module
    return sys.modules[name]


def _lockstep_pays(calls: Sequence[tuple[Kernel, int]]) -> bool:
    """Integer steps are too short to gain, unless they divide in a single loop."""
    checked = [kernel.loops[0][0] for kernel, depth in calls if depth and kernel.errors]
    division_gains = divides_in_simd() and all(depth <= 1 for _, depth in calls)
    return any(code not in INTEGERS or division_gains for code in checked)


def _costly_branches(kernels: dict[Block, list[Kernel]], end: Block) -> set[Block]:
    """The fewest blocks without which a body takes a third as long, and can still return."""
    work = {
        block: sum(TRANSCENDENTAL if x.ulp and x.loops[0][0] in FLOATS else 1 for x in its)
        for block, its in kernels.items()
    }

    def rest(skipped: set[Block]) -> int | None:
        """The work that is left. The blocks are in order."""
        reached = {next(iter(work))} - skipped
        for block in (x for x in work if x in reached):
            reached |= set(block.branch[1:] if block.branch else filter(None, [block.target]))
            reached -= skipped
        return sum(map(work.__getitem__, reached)) if end in reached else None

    skipped = set[Block]()
    for block in sorted(work, key=work.__getitem__, reverse=True):
        if work[block] >= TRANSCENDENTAL and (left := rest(skipped | {block})) is not None:
            skipped.add(block)
            if 3 * left <= sum(work.values()):
                return skipped
    return set()


def kernel_of(name: str, loop: str, body: Body, operands: Sequence[Scalar]) -> Kernel:
    blocks = dict(blocks_of(body.region))
    by_block = {
        block: [
            find_kernel(x.name, x.loop) for x in block.builder.finish().nodes if type(x) is Apply
        ]
        for block in blocks
    }
    calls = [(kernel, depth) for block, depth in blocks.items() for kernel in by_block[block]]
    kernels, writer = [x for x, _ in calls], BodyWriter(body.region, operands, body.results)
    raises = reduce(or_, (flag for block in blocks for _, flag in block.raises), 0)
    raises = reduce(or_, (x.raises for x in kernels), raises)
    host_only = next((x.host_only for x in kernels if x.host_only), "")
    has_errors, loops = raises or any(x.errors for x in kernels), any(blocks.values())
    forms: dict[Form, object] = {
        "attempt": has_errors and not (loops or host_only),
        "fast_path": not (loops or host_only),
        "slow_path": loops or host_only or any(x.slow_path for x in kernels),
    }
    for form in filter(forms.get, forms):
        writer.function(form)
    if not host_only and _lockstep_pays(calls):
        LockstepWriter(writer).function()
    if forms["attempt"] and (skipped := _costly_branches(by_block, body.end)):
        writer.function("attempt", skipped)
    functions = vars(_load(writer.out.text()))
    first, *slow = (functions[x] for x in ("fast_path", "slow_path") if x in functions)
    return Kernel(
        name,
        (loop,),
        first,
        slow_path=slow[0] if slow else None,
        attempt=functions.get("attempt"),
        cheap_attempt=functions.get("cheap_attempt"),
        errors=first if has_errors else None,
        underflow=first if any(x.underflow for x in kernels) else None,
        raises=raises,
        finite_errors=True,
        ulp=max((x.ulp for x in kernels if x.ulp), default=None),
        cost=sum((x.cost or MIN_COST) * TURNS**depth for x, depth in calls),
        raw_halves=True,
        returns_flags=True,
        is_scalar=bool(loops or host_only),
        lockstep=functions.get("lockstep"),
        host_only=host_only,
    )
