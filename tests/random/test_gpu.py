"""The GPU draws the processor's numbers."""

import hashlib

import numpy as np
import pytest

import opskit
from opskit.random import Generator, philox4x32
from tests.random import test_variate_stream as variates
from tests.random.test_stream import DIGESTS
from tests.support.loops import sampled
from tests.support.values import LAYOUTS


@pytest.mark.parametrize("name", sampled(list(DIGESTS), 4))
def test_format_1_is_pinned(name, gpu):
    draw, digest = DIGESTS[name]
    assert hashlib.sha256(draw(Generator(2011).advance(2)).tobytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize("name", sampled(list(variates.DIGESTS), 5))
def test_the_distributions_are_pinned(name, gpu):
    variates.assert_is_pinned(name)


def test_a_rejection_method_fills_a_device_array(gpu):
    a, shapes = gpu.to_device(np.zeros((8, 300)).T), variates.SHAPES
    with opskit.options(engine="auto"):
        assert Generator(4).gamma(shapes, 3, out=a) is a
        assert np.array_equal(gpu.to_host(a), Generator(4).gamma(shapes, 3, (300, 8)))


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


def test_a_fused_draw(gpu):
    def formula(rng):
        return rng.gamma(2.5, 2, 3000) * rng.standard_normal(3000, "f")

    with opskit.options(engine="serial"):
        expected = formula(Generator(5))
    assert np.array_equal(opskit.fuse(formula)(Generator(5)), expected)
    assert "gamma_try" in opskit.explain(opskit.fuse(formula), Generator(5)).source
