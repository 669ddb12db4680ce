"""The operators' records."""

import ast

import numpy as np
import pytest

from opskit.ir.accumulators import neutral
from opskit.ir.graph import NoKernelError
from opskit.kernels.record import catalogue, describe
from tests.support.processes import run

READ_EVERY_RECORD = """
import sys
from opskit.kernels.record import catalogue
print({name: (len(record.kernels), record.own_bits) for name, record in catalogue().items()})
print(sorted({"numba", "llvmlite", "scipy", "mpmath"} & sys.modules.keys()))
"""


def test_records_are_read_without_numba():
    facts, imported = run(READ_EVERY_RECORD).splitlines()
    expected = {name: (len(r.kernels), r.own_bits) for name, r in catalogue().items()}
    assert ast.literal_eval(facts) == expected
    assert imported == "[]"


def test_a_misspelt_fact_is_refused():
    with pytest.raises(TypeError, match="nuetral"):
        describe("add", nuetral=0)


def test_only_an_operator_that_may_be_reordered_has_a_neutral_element():
    assert np.signbit(neutral("add", np.dtype("d")))
    with pytest.raises(NoKernelError, match="subtract"):
        neutral("subtract", np.dtype("d"))
