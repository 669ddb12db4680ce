"""Strided operands on the GPU, which are found without a division."""

import random

import numpy as np
import pytest

import opskit
from opskit.backends.cuda import strides
from tests.support.oracle import assert_same_bits


@pytest.mark.parametrize("bits", [32, 64])
def test_a_reciprocal_gives_every_quotient(bits, monkeypatch):
    monkeypatch.setattr(strides, "MAX_NARROW", strides.MAX_NARROW if bits == 32 else 0)
    rng, top = random.Random(0), 2 ** (bits - 1) - 1
    for extent in (2, 3, 7, 4096, 4097, top // 2, *(rng.randrange(2, top // 2) for _ in range(99))):
        _, fields = strides.describe_strides((2, extent), {}, 0)
        last = top - top % extent
        for index in (0, extent - 1, extent, last - 1, last, top, rng.randrange(top)):
            assert index * (fields[1] % 2**bits) >> bits >> fields[2] == index // extent


@pytest.mark.parametrize("limit", [strides.MAX_NARROW, 0], ids=["32 bits", "64 bits"])
def test_strided_operands(limit, gpu, monkeypatch):
    monkeypatch.setattr(strides, "MAX_NARROW", limit)
    rng = np.random.default_rng(limit)
    for shape in rng.integers(2, 24, (5, 3)):
        a, out = rng.normal(size=(2, *(2 * shape))).astype("f")[:, ::2, ::-2, 1::2]
        b = rng.normal(size=(shape[0], 1, shape[2])).astype("f")
        x, y, z = map(gpu.to_device, (a, b, out))
        assert_same_bits(gpu.to_host(opskit.add(x, y, out=z)).copy(), a + b)
    assert f"at0_0 = np.int{32 if limit else 64}(" in opskit.explain(opskit.add, x, y, out=z).source
    if gpu.emulator:
        assert "div." not in gpu.emulator.launches[-1][-1]
