"""The PTX itself, and that running it on the host can find what is wrong with it."""

import re
from array import array

import numpy as np
import pytest

import opskit
from tests.emulator.instructions import UnknownInstructionError
from tests.emulator.translator import contractable, translate

SOURCE = """
import numpy as np
from opskit.backends.memory import load, store
from opskit.kernels.primitives import add, mul, out_of_line

TABLE = np.arange(100.0) ** 2

def work(item, descriptor, errors):
    x, y = load(descriptor[1], item, np.float64), load(descriptor[2], item, np.float64)
    store(descriptor[3], item, {})
"""
X, Y = np.random.default_rng(0).normal(size=(2, 512)) * [[1e6], [1]]


def computed(expression, gpu, source=SOURCE):
    from opskit.backends.cuda import driver as cuda

    arrays = [gpu.to_device(x) for x in (X, Y, X)]
    fields = array("q", [x.__cuda_array_interface__["data"][0] for x in arrays])
    text, blocks = source.format(expression), array("q", [X.size // cuda.THREADS])
    cuda.on_stream(None, cuda.Stream.launch, text, [blocks], fields, 1, None)
    return gpu.to_host(arrays[-1])


def ptx_for(*operands, name="add"):
    from opskit.backends.cuda import compilation

    return compilation.ptx_of(opskit.explain(getattr(opskit, name), *operands).source)


@pytest.fixture
def numbas_defaults(monkeypatch):
    from opskit.backends.cuda import compilation

    monkeypatch.delitem(compilation.NVVM_OPTIONS, "fma")


def test_a_product_beside_a_sum_is_rounded_twice(gpu):
    for expression in ("add(mul(x, y), x)", "x * y + x"):
        assert np.array_equal(computed(expression, gpu), X * Y + X)


def test_the_primitives_resist_contraction_by_themselves(emulated, numbas_defaults):
    assert np.array_equal(computed("mul(x, y) + x", emulated), X * Y + X)


def test_a_contracted_multiply_add_is_caught(emulated, numbas_defaults):
    contracted = computed("x + x * y", emulated)
    assert np.allclose(contracted, X * Y + X, rtol=1e-12, atol=1e-9)
    assert not np.array_equal(contracted, X * Y + X)


def test_a_multiply_that_the_assembler_may_contract_is_caught(emulated, numbas_defaults):
    with pytest.raises(AssertionError, match="may contract"), emulated.emulator.objecting():
        computed("x * y", emulated)
    assert contractable("mul.rn.f32 %f1, %f2, %f3; mul.lo.s32 %r1, %r2, %r3;") == []


def test_numbas_float_remainder_is_caught(emulated):
    theirs = computed("x % y", emulated)
    assert np.allclose(theirs, X % Y, rtol=0, atol=1e-6)
    assert not np.array_equal(theirs, X % Y)


def test_a_stray_access_is_caught(emulated):
    with pytest.raises(AssertionError, match="stray access"), emulated.emulator.objecting():
        computed("load(descriptor[1], item + 2**40, np.float64)", emulated)


@pytest.mark.parametrize(
    "instruction",
    ["ex2.approx.f32 %f1, %f2", "add.rz.f32 %f1, %f1, %f2", "div.full.f32 %f1, %f1, %f2", "trap"],
)
@pytest.mark.ptx
def test_an_unknown_instruction_is_refused(instruction):
    with pytest.raises(UnknownInstructionError, match=re.escape(instruction.split()[0])):
        translate(f".visible .entry work() {{ {instruction}; ret; }}")


def test_constant_tables(gpu):
    assert np.array_equal(computed("TABLE[item % 100]", gpu), (np.arange(512.0) % 100) ** 2)


def test_local_memory_and_calls(gpu):
    helper = """
from numba.extending import register_jitable
from opskit.backends.memory import scratch

@register_jitable
def shuffled(x, y, at):
    buffer = scratch(512)
    for i in range(64):
        store(buffer, (i * 5) & 63, x + i)
    return load(buffer, at & 63, np.float64) if at < 200 else shuffled_twice(y, at)

@register_jitable
def shuffled_twice(y, at):
    return y + at
"""
    items = np.arange(512)
    expected = np.where(items < 200, X + items * 13 % 64, Y + items)
    assert np.array_equal(computed("shuffled(x, y, item)", gpu, SOURCE + helper), expected)


@pytest.mark.parametrize("code", "fdi")
def test_a_dense_kernel_has_whole_loads_in_flight_and_little_else(code, emulated):
    x = np.ones(2**16, code)
    ptx = ptx_for(x, x)
    before_first_store = ptx[: ptx.index("st.global")]
    widths = [int(bits) // 8 for bits in re.findall(r"ld\.global\.\w(\d+)", before_first_store)]
    assert set(widths) == {x.itemsize}
    assert sum(widths) >= 32
    assert ".local" not in ptx
    assert "div." not in ptx[ptx.index("ld.global") :]


def test_a_kernel_that_would_spill_gets_more_registers(emulated, monkeypatch):
    from opskit.backends.cuda import compilation

    ptx = compilation.ptx_of(opskit.explain(opskit.add.reduce, X).source)
    assert not compilation.link(ptx, (9, 0), 24)
    monkeypatch.setattr(compilation, "REGISTERS", 24)
    assert compilation.assemble(ptx, (9, 0)) == compilation.link(ptx, (9, 0), None)
