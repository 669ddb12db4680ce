"""Python's operators and opskit's on the values of a body, as nodes of the current block."""

import operator
from contextlib import suppress
from typing import Any

import numpy as np

from opskit.frontend.arguments import Fallback
from opskit.frontend.operators import Operator, operator_of
from opskit.ir.builder import DOUBLE, INT64, find_kernel, loop_of
from opskit.jit.program import Region, Scalar, Unsupported, meeting
from opskit.jit.promotion import UINT64, common, dtype_of, fits, is_weak
from opskit.kernels.primitives import Function

BOOL = np.dtype(bool)
_GROWING: dict[Function, np.ufunc] = {  # those whose result may not fit the operands' dtype
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.pow: np.power,
    operator.lshift: np.left_shift,
    operator.neg: np.negative,
}
_ARITHMETIC: dict[Function, np.ufunc] = _GROWING | {
    operator.truediv: np.divide,
    operator.floordiv: np.floor_divide,
    operator.mod: np.remainder,
    operator.rshift: np.right_shift,
    operator.pos: np.positive,
    divmod: np.divmod,
    abs: np.absolute,
}
_COMPARISONS: dict[Function, np.ufunc] = {
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
}
_BITWISE: dict[Function, np.ufunc] = {
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    operator.invert: np.invert,
}
UFUNCS = _ARITHMETIC | _COMPARISONS | _BITWISE
_COMPARED = {ufunc.__name__ for ufunc in _COMPARISONS.values()}
_BY_POWER_OF_TWO: dict[str, tuple[str, Function]] = {
    "floor_divide": ("right_shift", lambda y: y.bit_length() - 1),
    "remainder": ("bitwise_and", lambda y: y - 1),
}
LARGEST_POWER = 1024  # of a constant exponent that is taken by multiplying


class Arithmetic:
    """Where it `widens`, integers that may grow take 64 bits, as they do in Numba."""

    def __init__(self, widens: bool) -> None:
        self.region: Region = []  # the body, or the loop that is being written
        self.block, self.widens = meeting([], self.region), widens
        self.operations = 0  # a measure of the code so far

    def cast(self, x: Any, dtype: np.dtype, is_weak: bool = False) -> Scalar:
        dtype_of(x)
        return self.block.scalar(self.block.value(x, dtype), is_weak)

    def kernel(self, name: str, operands: Any, loop: Any, is_weak: bool = False) -> Any:
        """The result of kernel `name`, or a tuple of several."""
        values = list(map(self.block.value, operands, loop))
        results = self.block.builder.apply(name, values, loop[len(values) :])
        self.operations += 1
        scalars = tuple(self.block.scalar(value, is_weak) for value in results)
        return scalars if len(scalars) > 1 else scalars[0]

    def select(self, condition: Any, x: Any, y: Any) -> Any:
        dtype, is_weak = common((x, y))
        return self.kernel("where", (condition, x, y), (BOOL, dtype, dtype, dtype), is_weak)

    def parts(self, z: Any) -> tuple[Any, Any]:
        real, imag = self.block.builder.parts(self.block.value(z, dtype_of(z)))
        return self.block.scalar(real, is_weak(z)), imag and self.block.scalar(imag, is_weak(z))

    def apply(self, op: Operator, *operands: Any) -> Any:
        """One of opskit's own operators."""
        name, given = op.__name__, list(map(dtype_of, operands))
        dtype, is_weak = common(operands)
        dtypes, is_integral = [dtype] * len(operands), all(x.kind in "biu" for x in given)
        if name == "ldexp":
            dtypes = [common((operands[0], 0.0))[0], INT64]
        elif is_integral and name in _COMPARED and dtype in (UINT64, DOUBLE):
            dtypes = [INT64 if fits(x, INT64) else UINT64 for x in operands]
        elif is_integral and dtype == DOUBLE and name.endswith("shift"):
            dtypes = [given[0]] * 2
        elif is_integral and dtype == DOUBLE and name.startswith("bitwise"):
            dtypes = [INT64] * 2
        try:
            loop = op.resolve_dtypes((*dtypes, *[None] * op.nout))
        except (Fallback, TypeError):
            raise Unsupported(f"{name} does not take {' and '.join(map(str, given))}") from None
        if is_integral:  # NumPy would take the root of a uint8 in float16
            loop = tuple(DOUBLE if x.kind == "f" else x for x in loop)
        if name in _BY_POWER_OF_TWO and dtype.kind in "iu" and _is_power_of_two(y := operands[1]):
            name, by = _BY_POWER_OF_TWO[name]
            operands = operands[0], by(y)
        kernel = find_kernel(name, loop_of(loop[: op.nin], loop[op.nin :]))
        if shortcut := kernel.shortcuts.get(operands[-1]):  # such as a root for a power by 0.5
            return self.kernel(shortcut, operands[:1], loop[1:], is_weak)
        return self.kernel(name, operands, loop, is_weak)

    def operate(self, function: Function, *operands: Any) -> Any:
        """One of Python's operators."""
        if all(type(x) in (bool, int, float, complex) for x in operands):
            with suppress(ArithmeticError, TypeError, ValueError):  # NumPy's answer, then
                if function not in (operator.pow, operator.lshift) or _is_short(operands[1]):
                    return function(*operands)
        if function in _ARITHMETIC and common(operands)[0] == BOOL:  # NumPy's True + True is True
            operands = tuple(self.cast(x, INT64, is_weak=True) for x in operands)
        if self.widens and function in _GROWING and common(operands)[0].char in "bBhHiI":
            # Only a product of two uint32 needs the sign's bit.
            is_full = function is operator.mul and all(dtype_of(x) == np.uint32 for x in operands)
            operands = self.cast(operands[0], UINT64 if is_full else INT64), *operands[1:]
        if function is operator.pow:
            return self._power(*operands)
        return self.apply(operator_of(UFUNCS[function]), *operands)

    def _power(self, x: Any, y: Any) -> Any:
        """As Numba does, it multiplies where it can: `x**3` by the general kernel is far slower."""
        if dtype_of(x).kind not in "fc" or not _is_short(y) or not y:
            return self.apply(operator_of(np.power), x, y)
        power = x
        for digit in f"{abs(y):b}"[1:]:
            power = self.operate(operator.mul, power, power)
            power = self.operate(operator.mul, power, x) if digit == "1" else power
        return power if y > 0 else self.operate(operator.truediv, 1.0, power)


def _is_power_of_two(x: Any) -> bool:
    return type(x) is int and x > 0 and x.bit_count() == 1


def _is_short(exponent: Any) -> bool:
    return type(exponent) is int and abs(exponent) <= LARGEST_POWER
