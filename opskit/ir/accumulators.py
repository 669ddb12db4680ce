"""How each kind of reduction holds a partial result, adds a term to it, and merges two."""

from typing import NamedTuple

import numpy as np

from opskit.ir.builder import DOUBLE, HALF, INT64, SINGLE, Builder
from opskit.ir.graph import UNWATCHED, NoKernelError, Value
from opskit.kernels.classification import is_number
from opskit.kernels.primitives import Function, isfinite
from opskit.kernels.record import record_of
from opskit.kernels.scaled_products import is_nonzero_number

BOOL, COMPLEX = np.dtype(bool), np.dtype("D")
# The reductions that give an extreme's position: the operator that finds it, and what cannot win.
POSITIONS = {"argmin": ("minimum", "greater_equal"), "argmax": ("maximum", "less_equal")}

Partial = tuple[Value, ...]  # a value for each part


def neutral(name: str, dtype: np.dtype) -> complex:
    """The neutral element of operator `name`. A datetime or timedelta is given by its count."""
    if (for_dtype := record_of(name).neutral) is None:
        raise NoKernelError(f"there is no kernel for {name}.reduce")
    return for_dtype(dtype)


class Part(NamedTuple):
    """One of the numbers that a partial result consists of."""

    dtype: np.dtype
    neutral: complex
    # Of a speculative accumulator. If it holds for the total, no step on the way had an error.
    proof: Function | None = None
    is_position: bool = False

    def as_array(self) -> np.ndarray:
        stored = "q" if self.dtype.kind in "mM" else self.dtype
        return np.array(self.neutral, stored).view(self.dtype)


class Accumulator:
    """Held in the terms' dtype, except for float16 in float32."""

    def __init__(self, name: str, dtype: np.dtype) -> None:
        self.name, self.wide = name, SINGLE if dtype == HALF else dtype
        self.parts: tuple[Part, ...] = (Part(self.wide, neutral(name, self.wide)),)

    @property
    def depends_on_order(self) -> bool:
        return self.name in ("add", "multiply") and self.wide.kind in "fc"

    def enter(self, builder: Builder, term: Value) -> Partial:
        return (builder.cast(term, self.wide),)

    def step(self, builder: Builder, so_far: Partial, term: Partial) -> Partial:
        # `maximum` tests its first operand for NaN, which then need not wait for the last step.
        return self.pair(builder, term, so_far)

    def pair(self, builder: Builder, left: Partial, right: Partial) -> Partial:
        return (builder.call(self.name, self.wide, *left, *right),)

    def finish(self, builder: Builder, initial: Value, total: Partial) -> Value:
        result = builder.call(self.name, self.wide, builder.cast(initial, self.wide), *total)
        return builder.cast(result, initial.dtype)


class _FloatSum(Accumulator):
    """A complex one has two parts, or each step would shuffle them in and out of its registers.

    A `speculative` one flags no errors, since a sum that is once infinite or NaN stays so.
    """

    def __init__(self, dtype: np.dtype, speculative: bool) -> None:
        super().__init__("add", dtype)
        self._real, self._speculative = np.finfo(self.wide).dtype, speculative
        part = Part(self._real, neutral("add", self._real), isfinite if speculative else None)
        self.parts = (part,) * (1 + (dtype.kind == "c"))

    def enter(self, builder: Builder, term: Value) -> Partial:
        return tuple(x for x in builder.parts(builder.cast(term, self.wide)) if x)

    def pair(self, builder: Builder, left: Partial, right: Partial) -> Partial:
        step, builder.step = builder.step, UNWATCHED if self._speculative else builder.step
        total = tuple(builder.call("add", self._real, *x) for x in zip(left, right, strict=True))
        builder.step = step
        return total

    def finish(self, builder: Builder, initial: Value, total: Partial) -> Value:
        if self.wide.kind == "c":
            total = (builder.call("from_parts", self.wide, *total),)
        return super().finish(builder, initial, total)


class _RealProduct(Accumulator):
    """Held as a float64 and a binary exponent, so that no partial product overflows."""

    def __init__(self) -> None:
        self.name, self.wide, self.parts = "multiply", DOUBLE, (Part(DOUBLE, 1), Part(INT64, 0))

    def enter(self, builder: Builder, term: Value) -> Partial:
        name = "unscale" if term.dtype == DOUBLE else "unscale_normal"
        return builder.apply(name, [builder.cast(term, DOUBLE)], [DOUBLE, INT64])

    def step(self, builder: Builder, so_far: Partial, term: Partial) -> Partial:
        """The fractions of one block cannot underflow."""
        (x, m), (y, n) = so_far, term
        return builder.call("multiply", DOUBLE, x, y), builder.call("add", INT64, m, n)

    def pair(self, builder: Builder, left: Partial, right: Partial) -> Partial:
        x, m = self.step(builder, left, right)
        fraction, n = builder.apply("unscale_normal", [x], [DOUBLE, INT64])
        return fraction, builder.call("add", INT64, m, n)

    def finish(self, builder: Builder, initial: Value, total: Partial) -> Value:
        scaled = self.step(builder, self.enter(builder, initial), total)
        return builder.cast(builder.call("ldexp", DOUBLE, *scaled), initial.dtype)


class _ShortProduct(_RealProduct):
    """Of a few unrolled terms, whose fractions need no scaling. An attempt splits none off."""

    def enter(self, builder: Builder, term: Value) -> Partial:
        return builder.apply("unscale_one_of_few", [builder.cast(term, DOUBLE)], [DOUBLE, INT64])

    def pair(self, builder: Builder, left: Partial, right: Partial) -> Partial:
        return self.step(builder, left, right)


class _ComplexProduct(Accumulator):
    """A complex128 and one exponent. Its smaller part may be subnormal, so every step rescales."""

    def __init__(self) -> None:
        self.name, self.wide, self.parts = "multiply", COMPLEX, (Part(COMPLEX, 1), Part(INT64, 0))

    def enter(self, builder: Builder, term: Value) -> Partial:
        return builder.apply("unscale", [builder.cast(term, COMPLEX)], [COMPLEX, INT64])

    def pair(self, builder: Builder, left: Partial, right: Partial) -> Partial:
        z, k = builder.apply("scaled_product", [left[0], right[0]], [COMPLEX, INT64])
        return z, builder.call("add", INT64, k, builder.call("add", INT64, left[1], right[1]))

    def finish(self, builder: Builder, initial: Value, total: Partial) -> Value:
        z, exponent = self.pair(builder, self.enter(builder, initial), total)
        sides = (builder.call("ldexp", DOUBLE, x, exponent) for x in builder.parts(z) if x)
        return builder.cast(builder.call("from_parts", COMPLEX, *sides), initial.dtype)


class _PlainProduct(Accumulator):
    """Scaling by powers of two changes no bit while all stays in range, which each step checks."""

    def __init__(self, scaled: Accumulator) -> None:
        self.name, self.wide, self._scaled = "plain_product", scaled.wide, scaled
        self.parts = (Part(self.wide, 1, is_nonzero_number if self.wide == COMPLEX else isfinite),)

    @property
    def depends_on_order(self) -> bool:
        return True

    def finish(self, builder: Builder, initial: Value, total: Partial) -> Value:
        if self.wide == COMPLEX:
            return self._scaled.finish(builder, initial, self._scaled.enter(builder, *total))
        first = builder.cast(initial, DOUBLE)
        builder.call("plain_product", DOUBLE, first, *total)  # for its test alone
        return builder.cast(builder.call("multiply", DOUBLE, first, *total), initial.dtype)


class _Position(Accumulator):
    """An extreme and where it first stands. NaN and NaT beat every number."""

    def __init__(self, name: str, dtype: np.dtype, is_long: bool) -> None:
        extreme, self._loses = POSITIONS[name]
        super().__init__(extreme, dtype)
        # If no term beats the neutral element, all equal it, and the first is the answer.
        self._counter = INT64 if is_long or self.wide.itemsize > 4 else np.dtype("i")
        self.parts += (Part(self._counter, 0, is_position=True),)

    def _beats(self, builder: Builder, x: Value, y: Value) -> Value:
        builder.step = UNWATCHED
        wins = builder.call("logical_not", BOOL, builder.call(self._loses, BOOL, x, y))
        return builder.call("logical_and", BOOL, wins, builder.call("equal", BOOL, y, y))

    def step(self, builder: Builder, so_far: Partial, term: Partial) -> Partial:
        """The extreme does not wait for the comparison, which takes several times as long."""
        wins = self._beats(builder, term[0], so_far[0])
        extreme = builder.call(self.name, self.wide, term[0], so_far[0])
        return extreme, builder.call("where", self._counter, wins, term[1], so_far[1])

    def pair(self, builder: Builder, left: Partial, right: Partial) -> Partial:
        (x, m), (y, n) = left, right
        holds = builder.call("logical_not", BOOL, self._beats(builder, y, x))
        is_earlier = builder.call("logical_and", BOOL, holds, builder.call("less", BOOL, m, n))
        wins = builder.call("logical_or", BOOL, self._beats(builder, x, y), is_earlier)
        return builder.call("where", self.wide, wins, x, y), builder.call(
            "where", m.dtype, wins, m, n
        )

    def finish(self, builder: Builder, initial: Value, total: Partial) -> Value:
        return total[1]


class _UncheckedPosition(_Position):
    """One comparison finds it among numbers. A NaN still spreads to the extreme."""

    def __init__(self, name: str, dtype: np.dtype, is_long: bool) -> None:
        super().__init__(name, dtype, is_long)
        self.parts = self.parts[0]._replace(proof=is_number), self.parts[1]

    def _beats(self, builder: Builder, x: Value, y: Value) -> Value:
        builder.step = UNWATCHED
        return builder.call("less" if self.name == "minimum" else "greater", BOOL, x, y)

    def pair(self, builder: Builder, left: Partial, right: Partial) -> Partial:
        position = super().pair(builder, left, right)[1]
        return builder.call(self.name, self.wide, left[0], right[0]), position


class _Optional(Accumulator):
    """A value, and a 1 if there is any. A user's function may not survive its own identity.

    A log-sum-exp gives NaN for `(-inf, -inf)`, for example. And some operators have no identity.
    """

    def __init__(self, name: str, dtype: np.dtype) -> None:
        self.name, self.wide, self.parts = name, dtype, (Part(dtype, 0),) * 2

    @property
    def depends_on_order(self) -> bool:
        return True

    def enter(self, builder: Builder, term: Value) -> Partial:
        return term, builder.constant(1, self.wide)

    def step(self, builder: Builder, so_far: Partial, term: Partial) -> Partial:
        return self.pair(builder, so_far, term)

    def pair(self, builder: Builder, left: Partial, right: Partial) -> Partial:
        has_left, has_right = (builder.cast(side[1], BOOL) for side in (left, right))
        builder.mask = both = builder.call("logical_and", BOOL, has_left, has_right)
        total = builder.call(self.name, self.wide, left[0], right[0])
        builder.mask = None
        value, has_any = (
            builder.call("where", self.wide, has_left, *x) for x in zip(left, right, strict=True)
        )
        return builder.call("where", self.wide, both, total, value), has_any

    def finish(self, builder: Builder, initial: Value, total: Partial) -> Value:
        is_given = builder.constant(int(record_of(self.name).identity is not None), self.wide)
        return self.pair(builder, (initial, is_given), total)[0]


def accumulator_for(
    name: str, dtype: np.dtype, speculative: bool = False, is_long: bool = True
) -> Accumulator:
    """Unless it `is_long`, an int32 can count the terms."""
    if name in POSITIONS:
        kind = _UncheckedPosition if speculative and dtype.kind == "f" else _Position
        return kind(name, dtype, is_long)
    if record_of(name).variant:
        return _Optional(name, dtype)
    if name == "multiply" and dtype.kind in "fc":
        scaled = _RealProduct() if dtype.kind == "f" else _ComplexProduct()
        return _PlainProduct(scaled) if speculative else scaled
    if name == "add" and dtype.kind in "fc":
        return _FloatSum(dtype, speculative)
    return Accumulator(name, dtype)


def unrolled_accumulator(name: str, dtype: np.dtype) -> Accumulator:
    if name == "multiply" and dtype.kind == "f":
        return _ShortProduct()
    return accumulator_for(name, dtype, is_long=False)
