"""Work that is larger than one process, or than its memory."""

import os
import sys

import numpy as np
import pytest

from tests.support.processes import finish, run, start

CLUSTER = """
import os, signal, sys
import dask.array as da, numpy as np, opskit
from distributed import Client, LocalCluster

def die_once(chunk, marker):
    if chunk.size and chunk[0] == 300_000 and not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return chunk

@opskit.fuse
def formula(x):
    return np.fmod(x, 7.0) * 2 + 1

if __name__ == "__main__":
    cluster = LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster):
        x = np.arange(600_000.0)
        lazy = da.from_array(x, 50_000).map_blocks(die_once, sys.argv[1], dtype=float)
        assert np.array_equal(formula(opskit.fmod(lazy, 1000.0)).compute(), x % 1000 % 7 * 2 + 1)
        drawn = opskit.random.default_rng(5).integers(0, 100, 200_000, chunks=30_000)
        at_once = opskit.random.default_rng(5).integers(0, 100, 200_000)
        assert np.array_equal(drawn.compute(), at_once)
        with opskit.options(zero_division="raise"):
            failing = opskit.fmod(drawn, 0)
        try:
            failing.compute()
        except ZeroDivisionError:
            print("finished")
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_cluster_with_a_cold_cache_and_a_dying_worker(tmp_path):
    script, marker = tmp_path / "job.py", tmp_path / "died"
    script.write_text(CLUSTER)
    assert finish(start(script, marker, OPSKIT_CACHE_DIR=tmp_path / "cache")) == "finished"
    assert marker.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")
def test_a_mapped_array_larger_than_the_memory_allowed(tmp_path):
    size = 2**25
    np.arange(size, dtype=float).tofile(tmp_path / "in")
    code = f"""
    import re, resource
    import dask.array as da, numpy as np, opskit
    x = np.memmap({str(tmp_path / "in")!r}, float, "r")
    out = np.memmap({str(tmp_path / "out")!r}, float, "w+", shape=x.shape)
    def work(count):
        opskit.fmod(x[:count], 7.0, out=out[:count])
        lazy = da.arange(count, chunks=2**18)
        chunks = lazy.map_blocks(lambda at: x[at[0] : at[-1] + 1], dtype=float, meta=np.empty(0))
        return opskit.fmod(chunks, 7.0).sum().compute(scheduler="sync")
    work(2**20)
    used = 1024 * int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (used + x.nbytes // 4,) * 2)
    try:
        np.array(x)
    except MemoryError:
        print(work(x.size), out.sum())
    """
    assert run(code).split() == [str(float((np.arange(size) % 7).sum()))] * 2
