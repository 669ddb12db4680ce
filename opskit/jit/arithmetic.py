"""Python's operators and opskit's on the values of a body, as nodes of the current block."""

import operator
from contextlib import suppress
from typing import Any

import numpy as np

from opskit.frontend.arguments import Fallback
from opskit.frontend.operators import Operator, operator_of
from opskit.ir.builder import DOUBLE, INT64, find_kernel, loop_of
from opskit.jit.program import WEAK, Region, Scalar, Type, Unsupported, meeting
from opskit.jit.promotion import SIGNED, UINT64, common, dtype_of, either, fits, type_of
from opskit.kernels.primitives import Function

BOOL = np.dtype(bool)
_ARITHMETIC: dict[Function, np.ufunc] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.pow: np.power,
    operator.lshift: np.left_shift,
    operator.neg: np.negative,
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
_COUNTED = {"left_shift", "right_shift", "power"}  # whose second operand is only a count
_BY_POWER_OF_TWO: dict[str, tuple[np.ufunc, Function]] = {
    "floor_divide": (np.right_shift, lambda y: y.bit_length() - 1),
    "remainder": (np.bitwise_and, lambda y: y - 1),
}
MAX_EXPONENT = 1024  # that is a constant, and is taken by multiplying
MIXED_SIGNS = "a uint64 meets a signed integer, and no dtype holds both: convert one of them"


class Arithmetic:
    """While `as_numba`, floats follow Numba's rules and not NumPy's."""

    def __init__(self) -> None:
        self.region: Region = []  # the body, or the loop that is being written
        self.block, self.as_numba = meeting([], self.region), False
        self.operations = 0.0  # a measure of the code so far

    def raise_if(self, condition: Any, make: Function, *arguments: Any) -> None:
        """The interpreter supplies it."""
        raise NotImplementedError

    def cast(self, x: Any, dtype: np.dtype, meets_as: str = "") -> Scalar:
        dtype_of(x)
        return self.block.scalar(self.block.value(x, dtype), meets_as)

    def checked(self, x: Any, dtype: np.dtype) -> Any:
        """`x`, which raises if a cast to `dtype` changes its sign."""
        if dtype.kind in "iu" and dtype_of(x).kind in "iu" and not fits(x, dtype):
            is_lost = self.kernel("less", (x, 0), (INT64, INT64, BOOL))
            self.raise_if(is_lost, OverflowError, MIXED_SIGNS)
        return x

    def kernel(self, name: str, operands: Any, loop: Any, meets_as: str = "") -> Any:
        """The result of kernel `name`, or a tuple of several."""
        values = list(map(self.block.value, operands, loop))
        results = self.block.builder.apply(name, values, loop[len(values) :])
        # Most steps on Python's ints are on a loop's counter, which LLVM folds once it is unrolled.
        kinds = {type_of(x) for x in operands if type(x) is Scalar}
        self.operations += 1 / 8 if kinds <= {(INT64, WEAK), (BOOL, "")} else 1
        scalars = tuple(self.block.scalar(value, meets_as) for value in results)
        return scalars if len(scalars) > 1 else scalars[0]

    def select(self, condition: Any, x: Any, y: Any) -> Any:
        dtype, meets_as = either((x, y), self.as_numba)
        operands = condition, self.checked(x, dtype), self.checked(y, dtype)
        return self.kernel("where", operands, (BOOL, dtype, dtype, dtype), meets_as)

    def parts(self, z: Any) -> tuple[Any, Any]:
        dtype, meets_as = type_of(z)
        real, imag = self.block.builder.parts(self.block.value(z, dtype))
        return self.block.scalar(real, meets_as), imag and self.block.scalar(imag, meets_as)

    def apply(self, op: Operator, *operands: Any) -> Any:
        """One of opskit's own operators."""
        if op.__name__ in _COMPARED and all(dtype_of(x).kind in "biu" for x in operands):
            operands = tuple(map(_infinite_if_huge, operands))
        name, given = op.__name__, list(map(dtype_of, operands))
        if name == "negative" and given == [UINT64]:  # which wraps, so that `x & -x` is right
            operands, given = (self.cast(operands[0], *SIGNED),), [INT64]
        dtype, meets_as = common(operands, self.as_numba)
        if name in _BY_POWER_OF_TWO and dtype.kind in "iu" and _is_power_of_two(operands[1]):
            ufunc, by = _BY_POWER_OF_TWO[name]
            return self.apply(operator_of(ufunc), operands[0], by(operands[1]))
        dtypes = [dtype] * len(operands)
        if name == "ldexp":
            dtypes = [common((operands[0], 0.0), False).dtype, INT64]
        elif dtype.kind in "iu" and UINT64 in given:
            dtypes, operands = self._beside_uint64(name, operands, dtype)
        try:
            loop = op.resolve_dtypes((*dtypes, *[None] * op.nout))
        except (Fallback, TypeError):
            raise Unsupported(f"{name} does not take {' and '.join(map(str, given))}") from None
        if dtype.kind in "biu":  # NumPy would take the root of a bool in float16
            loop = tuple(DOUBLE if x.kind == "f" else x for x in loop)
        kernel = find_kernel(name, loop_of(loop[: op.nin], loop[op.nin :]))
        if shortcut := kernel.shortcuts.get(operands[-1]):  # such as a root for a power by 0.5
            return self.kernel(shortcut, operands[:1], loop[1:], meets_as)
        return self.kernel(name, list(map(self.checked, operands, loop)), loop, meets_as)

    def _beside_uint64(self, name: str, operands: Any, dtype: np.dtype) -> tuple[Any, Any]:
        """The dtypes and operands by which a negative number keeps its meaning, if it can."""
        first = operands[0]
        if name in _COMPARED:
            return [INT64 if fits(x, INT64) else UINT64 for x in operands], operands
        if name == "bitwise_and":  # which is never negative
            dtype, operands = UINT64, [self.cast(x, UINT64) for x in operands]
        elif name in _COUNTED and type(first) is Scalar and first.dtype.kind == "i":
            dtype = INT64
        elif name == "subtract" and dtype == UINT64 and Type(INT64) in map(type_of, operands):
            # A difference from an int64 is not meant to wrap.
            self.raise_if(self.operate(operator.lt, *operands), OverflowError, MIXED_SIGNS)
        return [dtype] * len(operands), operands

    def operate(self, function: Function, *operands: Any) -> Any:
        """One of Python's operators."""
        if all(type(x) in (bool, int, float, complex) for x in operands):
            with suppress(ArithmeticError, TypeError, ValueError):  # NumPy's answer, then
                if function not in (operator.pow, operator.lshift) or _is_short(operands[1]):
                    return function(*operands)
        if function in _ARITHMETIC and all(dtype_of(x) == BOOL for x in operands):
            operands = tuple(self.cast(x, INT64, WEAK) for x in operands)  # True + True is 2
        if function is operator.pow:
            return self._power(*operands)
        return self.apply(operator_of(UFUNCS[function]), *operands)

    def _power(self, x: Any, y: Any) -> Any:
        """As Numba does, it multiplies where it can: `x**3` by the general kernel is far slower."""
        if dtype_of(x).kind not in "fc" or not _is_short(y):
            return self.apply(operator_of(np.power), x, y)
        one = self.cast(1, *type_of(x))
        power = x if y else one
        for digit in f"{abs(y):b}"[1:]:
            power = self.operate(operator.mul, power, power)
            power = self.operate(operator.mul, power, x) if digit == "1" else power
        return power if y >= 0 else self.operate(operator.truediv, one, power)


def _infinite_if_huge(x: Any) -> Any:
    if type(x) is not int or -(2**63) <= x < 2**64:
        return x
    return np.inf if x > 0 else -np.inf


def _is_power_of_two(x: Any) -> bool:
    return type(x) is int and x > 0 and x.bit_count() == 1


def _is_short(exponent: Any) -> bool:
    return type(exponent) is int and abs(exponent) <= MAX_EXPONENT
