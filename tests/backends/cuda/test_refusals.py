"""What has no GPU kernel is refused by name, and never runs on the CPU in silence."""

import numpy as np
import pytest

import opskit

QUANTILES = {"median": (), "quantile": (0.5,), "percentile": (50,)}
CALLS = QUANTILES | {f"nan{name}": rest for name, rest in QUANTILES.items()}
CALLS |= {"bincount": (), "histogram": (4,)}


@pytest.mark.parametrize("name", CALLS)
def test_quantiles_and_counts(name, gpu):
    for x in (np.arange(9), gpu.to_device(np.arange(9))):
        with pytest.raises(TypeError, match=f"{name} cannot run on the GPU, because .* no GPU"):
            getattr(opskit, name)(x, *CALLS[name])


def test_at(gpu):
    x, index = gpu.to_device(np.zeros(3)), gpu.to_device(np.arange(3))
    with pytest.raises(TypeError, match=r"add\.at has no GPU kernel"):
        opskit.add.at(x, index, 1.0)
    assert not gpu.to_host(x).any()
