import random
from ctypes.util import find_library
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings

import opskit
from opskit.trace import plans, tree
from tests.support.gpu import GPU_ENGINES, choose_driver, emulated_gpu, real_gpu
from tests.support.interpreter import interpreting
from tests.support.rederiving import rederiving

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture(params=["serial", "parallel"])
def engine(request):
    """Runs the test on every engine that runs opskit's own kernels."""
    with opskit.options(engine=request.param):
        yield request.param


@pytest.fixture(params=["parallel"])
def target(request):
    """Runs the test once for each target. For tests that compile many kernels."""
    with opskit.options(engine=request.param):
        yield request.param


@pytest.fixture
def interpreted():
    """Fused graphs are computed by NumPy, node by node. For tests of what is recorded, and when."""
    with interpreting(), rederiving(), opskit.options(engine="serial"):
        yield


@pytest.fixture
def one_by_one(monkeypatch):
    """Recorded calls are made by NumPy in the end, as if every site of a program were erratic."""
    monkeypatch.setattr(plans, "_may_compile", lambda paths: not paths[0][0].is_users)
    with patch.dict(tree.ROOT.edges, clear=True):
        yield


def _gpu(request):
    if request.param == "ptx":
        return emulated_gpu()
    return real_gpu(request.config.getoption("require_cuda"))


@pytest.fixture(params=GPU_ENGINES)
def gpu(request):
    """Runs the test on the emulated GPU and on the real one, under `engine="cuda"`.

    `gpu.to_device` and `gpu.to_host` move arrays.
    """
    with _gpu(request) as device, opskit.options(engine="cuda"):
        yield device


@pytest.fixture(params=GPU_ENGINES[:1])
def emulated(request):
    """`gpu` without the real one, for tests that look into `emulated.emulator`."""
    with emulated_gpu() as device, opskit.options(engine="cuda"):
        yield device


@pytest.fixture(params=["parallel", *GPU_ENGINES])
def every_target(request):
    """`target` and both GPUs. Each kernel that the test needs costs CI a second more."""
    if request.param == "parallel":
        with opskit.options(engine="parallel"):
            yield "parallel"
    else:
        with _gpu(request), opskit.options(engine="cuda"):
            yield "cuda"


def pytest_addoption(parser):
    parser.addoption(
        "--require-cuda", action="store_true", help="fail the GPU's tests if there is no GPU"
    )
    parser.addoption("--sample", type=int, help="run only a seeded sample of so many tests")


def pytest_configure(config):
    has_driver = config.getoption("require_cuda") or find_library("cuda")
    choose_driver(is_real=has_driver and not config.getoption("markexpr").startswith("ptx"))


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    if "exhaustive" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(
            items=[i for i in items if i.get_closest_marker("exhaustive")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    if count := config.getoption("sample"):
        items[:] = random.Random(0).sample(items, min(count, len(items)))
