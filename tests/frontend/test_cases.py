"""Inputs that other operator libraries got wrong."""

import numpy as np
import pytest

import opskit
from tests.support.oracle import assert_same_bits, assert_same_outcome, outcome

a = np.array


def transposed_in_place(m):
    square = np.arange(360000.0).reshape(600, 600)
    return m.add(square, square.T, out=square)


def difference_of_squares(m):
    x = a([4097.0], "f4")
    return m.subtract(m.multiply(x, x), m.multiply(x, x))


CASES = {
    "MIN % -1": lambda m: m.remainder(a([-(2**31), 9], "i4"), a([-1, -1], "i4")),
    "MIN // -1": lambda m: m.floor_divide(a([-(2**63)]), a([-1])),
    "fmod of MIN": lambda m: m.fmod(a([-(2**63), -7]), a([-1, 3])),
    "% 0": lambda m: m.remainder(a([5, -5]), a([0, 0])),
    "negative power": lambda m: m.power(a([2, 0]), a([-2, -2])),
    "full shift": lambda m: m.left_shift(np.ones(19, "i8"), np.full(19, 64)),
    "zero remainders": lambda m: m.remainder(a([-6.0, 6.0]), a([3.0, -3.0])),
    "zero quotients": lambda m: m.floor_divide(a([0.0, -0.0, 0.0]), a([5.0, 5.0, -5.0])),
    "rounded quotient": lambda m: m.floor_divide(a([1.0, 6.0]), a([0.1, 0.2])),
    "uint64 == int64": lambda m: m.equal(a([2**62 + 1], "u8"), a([2**62])),
    "uint64 + 1": lambda m: m.add(a([2**60], "u8"), 1),
    "uint8 / 300": lambda m: m.divide(a([30], "u1"), 300),
    "int after float": lambda m: (m.add(np.ones(1), np.ones(1)), m.add(a([2**53]), a([1]))),
    "half from infinity": lambda m: m.nextafter(a([np.inf, -np.inf], "f2"), np.ones(2, "f2")),
    "complex / 0": lambda m: m.divide(a([2 + 1j]), a([0j])),
    "transposed in place": transposed_in_place,
    "masked zero": lambda m: m.divide(
        a([6.0, 6.0]), a([0.0, 3.0]), out=np.full(2, -1.0), where=a([False, True])
    ),
    "sign of NaN": lambda m: m.sign(np.full(64, np.nan)),
    "error_flag in the last thread": np.errstate(divide="raise")(
        lambda m: m.divide(1.0, np.arange(2.0**20)[::-1].copy())
    ),
    "ignored error_flag": np.errstate(all="ignore")(lambda m: m.log(np.zeros(2**20))[-1]),
    "methods": lambda m: (m.add.reduce(np.ones(2**21)), m.add.accumulate(np.ones(2**21))[-1]),
    "contraction": difference_of_squares,
    "big-endian": lambda m: m.add(a([1, 256], ">u2"), a([2, 1], ">u2")),
    "masked array": lambda m: m.multiply(np.ma.array([2.0, 9.0], mask=[False, True]), 3).filled(),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_case(case, engine):
    assert_same_outcome(outcome(case, opskit), outcome(case, np))


@pytest.mark.parametrize("chosen", ["auto", "parallel"])
def test_a_step_between_zeros_lands_on_the_second(chosen):
    zeros = a([0.0, -0.0], "f2")
    with opskit.options(engine=chosen):
        assert_same_bits(opskit.nextafter(zeros, -zeros), -zeros)
        assert_same_bits(opskit.nextafter(zeros[0], -0.0), zeros[1])
