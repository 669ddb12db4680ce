"""Within a fused call, the memory of a large array goes to the next one of its size."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name
from numpy.testing import assert_array_equal

import opskit
from opskit.backends.cpu import recycling
from opskit.internals import numpy_allocators
from tests.support.processes import run

X = np.linspace(0, 1, 2**17)
DEFAULT = "default_allocator"


def kept():
    """The sizes of the blocks."""
    first = recycling.BLOCKS + 1
    return [*recycling._pool[first : first + 2 * recycling._pool[recycling.COUNT] : 2]]


@pytest.fixture
def started():
    recycling.start()
    yield
    recycling.stop()


def relax(x, after_each=lambda x: None):
    for _ in range(6):
        new = 0.5 * x + 0.1
        if np.abs(new - x).max() < 0:
            break
        after_each(x := new)
    return x


def test_a_block_serves_the_next_array_of_its_size(started):
    x, y = np.full(2**17, 3.0), np.full(2**17, 4.0)
    del x, y
    assert kept() == [2**20] * 2
    assert_array_equal(np.empty(2**18, "f").view("d"), 4)
    assert not np.zeros(2**17).any()


def test_another_size_first_frees_as_many_bytes(started):
    blocks = [np.empty(2**17) for _ in range(5)]
    del blocks
    held = [np.empty(2**10)]
    assert len(kept()) == 5
    held.append(np.empty(2**18))
    assert len(kept()) == 3
    held.append(np.zeros(2**17 + 1))
    assert len(kept()) == 1


def test_only_so_many_blocks_are_kept(started):
    blocks = [np.empty(2**14) for _ in range(2 * recycling.MAX_BLOCKS)]
    del blocks
    assert len(kept()) == recycling.MAX_BLOCKS


def test_only_so_many_bytes_are_kept(started):
    blocks = [np.empty(recycling.MAX_BYTES // 3, "B") for _ in range(5)]
    del blocks
    np.empty(recycling.MAX_BYTES + 1, "B")
    assert not kept()
    blocks = [np.empty(recycling.MAX_BYTES // 3, "B") for _ in range(5)]
    del blocks
    assert len(kept()) == 3


def test_small_arrays_make_room_as_they_add_up(started):
    np.empty(2**20)
    for _ in range(1000):
        np.empty(2**12)
    assert kept() == [2**23]
    small = [np.empty(2**12) for _ in range(100)]
    assert small and not kept()


def test_an_array_can_be_resized(started):
    x = np.arange(2.0**17)
    x.resize(2**18, refcheck=False)
    assert_array_equal(x, [*range(2**17), *[0] * 2**17])
    x.resize(2**15, refcheck=False)
    del x
    assert kept()[-1] == 2**18


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_kept_once_the_call_is_over(fails):
    arrays, names = [], []

    def look(x):
        arrays[:] = [x]
        names.append(get_handler_name())
        if fails and len(names) == 4:
            raise KeyboardInterrupt

    if fails:
        with pytest.raises(KeyboardInterrupt):
            opskit.fuse(relax)(X, look)
    else:
        assert_array_equal(opskit.fuse(relax)(X, look), relax(X))
    assert names[-1] == get_handler_name(arrays[0]) == "opskit"
    assert arrays[0].flags.owndata
    assert get_handler_name() == DEFAULT and not kept()
    arrays.clear()
    gc.collect()
    assert not kept()


def test_a_lone_formula_needs_none():
    assert get_handler_name(opskit.fuse(lambda x: x * 2 + 1)(X)) == DEFAULT


def test_the_users_own_allocator_stays():
    own = numpy_allocators.new_handler(b"own", numpy_allocators.default_allocator())
    before = numpy_allocators.set_handler(own)
    try:
        assert get_handler_name(opskit.fuse(relax)(X)) == get_handler_name() == "own"
    finally:
        numpy_allocators.set_handler(before)


def test_threads_share_the_pool():
    fused, starts = opskit.fuse(relax), [X[: 2**16 + k % 3] + k for k in range(24)]
    with ThreadPoolExecutor(4) as threads:
        results = [*threads.map(fused, starts)]
    for result, start in zip(results, starts, strict=True):
        assert_array_equal(result, relax(start))
    assert not kept()


def test_threads_may_make_the_first_call_together():
    code = """
        import gc, sys, threading, numpy as np, opskit
        from tests.backends.cpu.test_recycling import get_handler_name, relax
        sys.setswitchinterval(1e-5)
        x, barrier, names = np.linspace(0, 1, 2**21), threading.Barrier(4), set()

        def work():
            for k in range(8):
                barrier.wait()
                assert opskit.fuse(relax)(x[k:: k + 1]).size
            names.add(get_handler_name())

        threads = [threading.Thread(target=work) for _ in range(4)]
        [each.start() for each in threads], [each.join() for each in threads]
        print(*names, gc.isenabled())
    """
    assert run(code, PYTHONMALLOC="debug") == f"{DEFAULT} True"


def test_an_array_may_outlive_the_package():
    code = """
        import sys, numpy as np, opskit
        from tests.backends.cpu.test_recycling import X, get_handler_name, relax
        sys.last = np.last = opskit.fuse(relax)(X)
        print(get_handler_name(np.last))
    """
    assert run(code).strip() == "opskit"
