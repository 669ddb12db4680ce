import pytest
from hypothesis import HealthCheck, settings

import opskit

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


def pytest_collection_modifyitems(config, items):
    if "exhaustive" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(
            items=[i for i in items if i.get_closest_marker("exhaustive")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
