"""The kernels that seeded random numbers are made of, whose bits may never change."""

import pytest

from tests.support.accuracy import LOOPS
from tests.support.digests import digest

FROZEN = {
    "exp-d_d": "1da9fd0f285952c96cb8",
    "expm1-d_d": "de7d1cd6ddd514c0f795",
    "gammaln-d_d": "de31bfaa93d192841ba3",
    "log-d_d": "4035727bc439026e7c60",
    "log-f_f": "1cd737e6261fd47a9f6d",
    "log1p-d_d": "4fdd952c6d91fd7a9282",
    "ndtri-d_d": "c30f4787598e13527c72",
    "ndtri-f_f": "2cdb845f4edbc397f28b",
    "sin-d_d": "039d8330e6a4d7b99e77",
}
ADVICE = (
    "opskit.random's distributions are computed from this kernel and its helpers, and promise the "
    "same numbers in every release. Do not pin these bits anew: leave the old helpers and "
    "coefficients to the draws, and see that tests/random/test_variate_stream.py passes unchanged."
)


@pytest.mark.parametrize("name", FROZEN)
def test_random_numbers_rest_on_these_bits(name, target):
    (loop,) = (loop for loop in LOOPS if str(loop) == name)
    assert digest(loop) == FROZEN[name], ADVICE
