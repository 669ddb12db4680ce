"""The GPU draws the processor's numbers."""

import hashlib

import numpy as np
import pytest

import opskit
from opskit.random import Generator, philox4x32
from tests.random.test_stream import DIGESTS
from tests.support.loops import sampled
from tests.support.values import LAYOUTS


@pytest.mark.parametrize("name", sampled(list(DIGESTS), 4))
def test_format_1_is_pinned(name, gpu):
    draw, digest = DIGESTS[name]
    assert hashlib.sha256(draw(Generator(2011).advance(2)).tobytes()).hexdigest()[:16] == digest


def test_philox_known_answer(gpu):
    assert philox4x32([0] * 4, [0] * 2).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("layout", ["dense", "fortran", "reversed", "spaced"])
@pytest.mark.parametrize("high", [1000, 3 ** np.arange(1, 38)], ids=["one bound", "bounds"])
def test_a_fill_on_the_device(layout, high, gpu):
    a = gpu.to_device(LAYOUTS[layout](np.zeros((30, 37), np.int64)))
    with opskit.options(engine="auto"):
        assert Generator(1).random_(a, -5, high) is a
        assert np.array_equal(gpu.to_host(a), Generator(1).integers(-5, high, (30, 37)))


def test_a_draw_that_the_gpu_fails_leaves_its_numbers_to_the_processor(emulated, monkeypatch):
    monkeypatch.setattr(emulated.emulator, "capacity", 0)
    generator = Generator(3)
    with pytest.raises(MemoryError):
        generator.random(9)
    assert generator.state == Generator(3).state


def test_a_refused_fill_changes_nothing(gpu):
    generator, a = Generator(2), gpu.to_device(np.ones(9, np.int8))
    with pytest.raises(ValueError, match="int8: 200"):
        generator.random_(a, 200)
    with pytest.raises(TypeError, match="share memory"):
        generator.random_(gpu.to_device(np.broadcast_to(1, 9)))
    assert generator.state == Generator(2).state
    assert gpu.to_host(a).all()
