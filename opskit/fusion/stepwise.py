"""Runs recorded steps one by one, as the plain function would, until a kernel for them can pay."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opskit.frontend import formulas
from opskit.fusion.steps import Operation, may_differ
from opskit.runtime.options import options

# Nanoseconds that NumPy must have spent on a structure before it is compiled: once it has recurred,
# and at first sight. Every third kernel of a function doubles the first, so that a function which
# keeps taking new branches soon stops compiling.
WORK_OF_RECURRING, WORK_AT_FIRST_SIGHT = 100_000, 1_000_000
KERNELS_PER_DOUBLING, KERNELS_AT_FIRST_SIGHT = 3, 4
MOST_STRUCTURES = 4096
# What NumPy must take for a tape to repay its launch, and the recording of its parts.
WORK_OF_A_LAUNCH, WORK_OF_A_STEP, WORK_OF_A_COMPOSITION = 80_000, 15_000, 80_000
MOST_CREDIT = 2_000_000  # that a site's earlier gains may offset
WORK_OF_A_PLAN, WORK_OF_PLANNING_A_STEP = 500_000, 50_000

_work: dict[Hashable, float] = {}  # infinite for a structure that has its kernel
_kernels: Counter[object] = Counter()
_planned: set[int] = set()


class Site:
    """An operation in the user's code. Recording it has not paid below `smallest` elements."""

    smallest, credit = 0, 0.0

    def learn(self, size: int, gain: float) -> None:
        """From a tape that it had a part in."""
        self.credit = min(MOST_CREDIT, self.credit + gain)
        if self.credit < 0:
            self.smallest, self.credit = max(self.smallest, size + size // 8), 0


def compiling_pays(
    subject: object, outline: Hashable, work: float, kernels: int, shapes: int, steps: int
) -> bool:
    """`outline` is a structure without its shapes, and `work` what NumPy takes for it this time.

    `shapes` is a hash of those. Each new one must be planned, and some programs repeat none.
    """
    if len(_work) + len(_planned) >= MOST_STRUCTURES:
        for history in (_work, _kernels, _planned):
            history.clear()
    earlier, is_known = _work.get(outline, 0), shapes in _planned
    _planned.add(shapes)
    if earlier == np.inf:
        return is_known or work >= WORK_OF_A_PLAN + steps * WORK_OF_PLANNING_A_STEP
    count = _kernels[subject]
    if earlier:
        pays = earlier + work >= kernels * WORK_OF_RECURRING * 2 ** (count // KERNELS_PER_DOUBLING)
    else:
        pays = work >= kernels * WORK_AT_FIRST_SIGHT and count < KERNELS_AT_FIRST_SIGHT
    _work[outline] = np.inf if pays else earlier + work
    _kernels[subject] += pays * kernels
    return pays


class UnderMask(NamedTuple):
    """A step on selections. It computes every element, but reports only for those of the mask."""

    operation: Operation

    def perform(self, operands: Sequence[Any], target: np.ndarray | None) -> Any:
        (*inputs, mask), errors = operands, list[str]()
        with np.errstate(all="call", call=lambda kind, _: errors.append(kind)):
            result = perform(self.operation, inputs, None if target is None else target.copy())
        try:
            if errors:
                chosen = [x[mask] if np.ndim(x) else x for x in inputs]
                perform(self.operation, chosen, None if target is None else target[mask])
        finally:  # a ufunc raises after it has written
            if target is not None:
                np.copyto(target, result)
        return result


def perform(operation: Any, operands: Sequence[Any], target: np.ndarray | None) -> Any:
    """One step on real operands. Returns what NumPy's call would."""
    if type(operation) is UnderMask:
        return operation.perform(operands, target)
    if type(operation) is not Operation:
        return operation(*operands)
    operator, keywords = operation.ufunc, dict(operation.keywords)
    if operator is formulas.CAST:
        if target is None:
            return operands[0].astype(operands[1].dtype)
        return np.copyto(target, operands[0], "unsafe")
    if operator is formulas.CHOOSE:
        return np.where(*operands) if target is None else np.copyto(target, np.where(*operands))
    if operator in (formulas.ROUND_TO_PLACES, formulas.ROUND_TO_TENS):  # NumPy has no such call
        with options(engine="parallel"):
            return operator(*operands)
    if operation.is_masked:
        keywords["where"] = operands[-1]
    if target is not None:
        keywords["out"] = target
    inputs = operands[: operator.nin]
    return (operator if may_differ(operator, inputs) else operator._reference)(*inputs, **keywords)
