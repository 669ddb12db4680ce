"""The back end without its extra or a driver, under Numba's switches, and if numba-cuda changes."""

import sys

import numpy as np
import pytest

import opskit
from tests.support.processes import run


def test_only_the_driver_and_the_compiler_need_numba():
    script = """
        import importlib, pkgutil, sys
        from opskit.backends import cuda
        loaded = [name for name in sys.modules if name.startswith("numba.")]
        sys.modules.update(dict.fromkeys(["numba", "numba_cuda", *loaded]))
        for module in pkgutil.iter_modules(cuda.__path__):
            try:
                importlib.import_module(f"{cuda.__name__}.{module.name}")
            except ImportError:
                print(module.name)
    """
    assert run(script).split() == ["compilation", "driver", "internals"]


def test_without_the_extra():
    script = """
        import runpy, sys, numpy as np, opskit
        sys.modules["numba_cuda"] = sys.modules["numba.cuda"] = None
        try:
            with opskit.options(engine="cuda"):
                opskit.add(np.ones(3), 1)
        except ImportError as error:
            print(error)
        sys.argv[1:] = ["info"]
        runpy.run_module("opskit", run_name="__main__")
    """
    cure = 'running on a GPU needs the cuda extra: type pip install ".[cuda]" in a clone of opskit'
    raised, *info = run(script).splitlines()
    assert raised == cure
    assert [line.partition("none: ")[2] for line in info if line.startswith("GPU")] == [cure]


WITH_A_DRIVER = """
import os, sys, numpy as np, opskit
from tests.backends.cuda.test_runtime import failing
from tests.emulator import libcuda
from tests.support.gpu import emulated_gpu

def attempt():
    try:
        with opskit.options(engine="cuda"):
            print(opskit.add(np.ones(3), 1), flush=True)
    except RuntimeError as error:
        print(error, flush=True)

libcuda.install()
"""


def test_a_driver_that_cannot_be_loaded(emulated):
    assert "not be loaded: install" in run(WITH_A_DRIVER + "attempt()", NUMBA_DISABLE_CUDA=1)


def test_a_driver_that_finds_no_gpu_says_so_every_time(emulated):
    script = "libcuda.emulator().cuInit = failing('NO_DEVICE'); attempt(); attempt()"
    assert run(WITH_A_DRIVER + script).count("finds no GPU: check") == 2


def test_a_forked_process_is_refused_and_drops_memory_in_silence(emulated):
    script = """
sys.unraisablehook = print
with emulated_gpu() as gpu:
    attempt()
    x = gpu.to_device(np.ones(3))
    if not os.fork():
        attempt()
        del x
        sys.stdout.flush()
        os._exit(0)
    os.wait()
    attempt()
"""
    before, in_the_child, after = run(WITH_A_DRIVER + script).splitlines()
    assert before == after == "[2. 2. 2.]"
    assert "start processes with the 'spawn' method" in in_the_child


def test_the_simulator_is_refused(emulated):
    script = """
        import numpy as np, opskit
        try:
            with opskit.options(engine="cuda"):
                opskit.add(np.ones(3), 1)
        except RuntimeError as error:
            print(error)
    """
    assert "unset NUMBA_ENABLE_CUDASIM" in run(script, NUMBA_ENABLE_CUDASIM=1)


def test_kernels_compile_although_the_jit_is_disabled(emulated, tmp_path):
    script = """
        import numpy as np, opskit
        from tests.support.gpu import choose_driver, emulated_gpu
        choose_driver(is_real=False)
        with emulated_gpu(), opskit.options(engine="cuda"):
            print(opskit.remainder(np.array([7.0, -7.0]), 4), opskit.add.reduce(np.arange(5)))
        import numba
        print(numba.config.DISABLE_JIT)
    """
    assert run(script, NUMBA_DISABLE_JIT=1, OPSKIT_CACHE_DIR=tmp_path) == "[3. 1.] 10\n1"


@pytest.fixture
def compile_afresh(emulated, monkeypatch, tmp_path):
    from opskit.backends.cuda.compilation import assemble, ptx_of

    monkeypatch.setenv("OPSKIT_CACHE_DIR", str(tmp_path))
    return lambda: assemble(ptx_of(opskit.explain(opskit.negative, np.ones(3, "b")).source), (9, 0))


@pytest.mark.parametrize(
    ("name", "message"),
    [("numba.cuda.dispatcher._Kernel.bind", "has no numba.cuda.dispatcher._Kernel.bind")],
)
def test_a_missing_private_api_is_named(name, message, compile_afresh, monkeypatch):
    monkeypatch.delattr(name)
    with pytest.raises(RuntimeError, match=f"does not support numba_cuda 0.*{message}"):
        compile_afresh()


def test_other_launch_parameters_are_noticed(emulated, monkeypatch):
    from opskit.backends.cuda import internals

    wider = internals.SIGNATURE.replace("int64,", "int64[:],")
    monkeypatch.setattr(internals, "SIGNATURE", wider)
    monkeypatch.setattr(internals, "LAYOUT", "(n),(k)->()")
    with pytest.raises(RuntimeError, match="take arrays in another way"):
        internals.compile_gufunc("def work(item, descriptor, errors): pass", (7, 5), {})


def test_compiling_leaves_numba_cuda_as_it_was(compile_afresh):
    dispatcher = sys.modules["numba.cuda.dispatcher"]
    before = dispatcher.get_current_device, dispatcher._Kernel.bind
    assert compile_afresh().startswith(b"\x7fELF")
    assert (dispatcher.get_current_device, dispatcher._Kernel.bind) == before


def test_arrays_that_hide_the_default_stream_are_noticed(emulated, monkeypatch):
    from opskit.backends.cuda import internals

    exported = property(lambda array: {"stream": int(array.stream) if array.stream else None})
    monkeypatch.setattr(internals.DeviceNDArray, "__cuda_array_interface__", exported)
    with pytest.raises(RuntimeError, match="cannot name the default stream"):
        internals._check_stream_export()
