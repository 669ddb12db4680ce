"""The kernel cache may be in any state."""

import os
from pathlib import Path

import pytest

from opskit.backends.cpu.launcher import threads_functions
from opskit.runtime import disk_cache
from tests.support.processes import finish, run, start

CALL = """
import numpy as np, opskit
from opskit.backends.cpu import compilation
lowered, compiled = compilation.lowered, []
compilation.lowered = lambda *args: compiled.append(args) or lowered(*args)
x = np.arange(50_000, dtype="i2")
assert np.array_equal(opskit.fmod(x, 7), np.fmod(x, 7))
print(len(compiled))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSKIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_racing_processes_leave_good_entries_and_damage_is_mended(folder):
    for process in [start("-c", CALL) for _ in range(3)]:
        finish(process)
    entry, *others = folder.iterdir()
    assert len(others) == 4 + len(threads_functions())  # a kernel, and what finds and runs it
    assert run(CALL) == "0"
    entry.write_bytes(entry.read_bytes()[:-100])
    assert run(CALL) == "1"
    assert run(CALL) == "0"


def test_an_unwritable_cache_is_done_without(folder):
    folder.write_text("a file where the folder should be")
    assert run(CALL) == str(5 + len(threads_functions()))


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:40] + b"?" + data[41:]]
)
def test_a_damaged_entry_is_not_read(folder, damage):
    disk_cache.write("key", b"machine code" * 9)
    assert disk_cache.read("key") == b"machine code" * 9
    (entry,) = disk_cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.read("key") is None


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_an_entry_that_others_can_write_is_not_read(folder):
    disk_cache.write("key", b"machine code")
    assert folder.stat().st_mode & 0o077 == 0
    disk_cache.entries()[0].chmod(0o666)
    assert disk_cache.read("key") is None


def test_the_least_recently_used_entries_are_evicted(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "LIMIT", 10_000)
    monkeypatch.setattr(disk_cache, "HEADROOM", 2_000)
    for number in range(30):
        disk_cache.write(f"key{number}", bytes(968))  # with its checksum, 1,000 bytes
        os.utime(folder / f"key{number}.kernel", (number, number))
        assert disk_cache.read("key0")
        assert len(disk_cache.entries()) <= 10
    kept = {entry.stem for entry in disk_cache.entries()}
    assert kept == {"key0", *(f"key{number}" for number in range(31 - len(kept), 30))}
    assert len(kept) >= 8


def test_the_folder_is_listed_by_no_read_and_few_writes(folder, monkeypatch):
    listings = []
    monkeypatch.setattr(disk_cache, "entries", lambda: listings.append(1) or [folder / "gone"])
    for number in range(20):
        disk_cache.write(f"key{number}", b"machine code")
        assert disk_cache.read(f"key{number}")
    assert len(listings) == 1


def test_processes_that_evict_each_others_entries_read_only_whole_ones(folder):
    code = """
import random
from opskit.runtime import disk_cache
disk_cache.LIMIT, disk_cache.HEADROOM = 10_000, 1_000
for _ in range(300):
    payload = bytes([number := random.randrange(40)]) * 900
    assert disk_cache.cached(str(number), lambda: payload) == payload
"""
    for process in [start("-c", code) for _ in range(3)]:
        finish(process)
    assert 0 < len(list(folder.iterdir())) <= 13


def test_the_key_changes_with_a_helper_of_a_helper(monkeypatch):
    source = "from opskit.kernels.float_division import remainder"

    def key_after_editing(module):
        with monkeypatch.context() as patch:
            patch.setitem(disk_cache.SOURCES, module, disk_cache.SOURCES[module] + "# edited")
            disk_cache._module_digest.cache_clear()
            key = disk_cache.key_of(source)
        disk_cache._module_digest.cache_clear()
        return key

    assert key_after_editing("opskit.kernels.primitives") != disk_cache.key_of(source)
    assert key_after_editing("opskit.kernels.bitwise") == disk_cache.key_of(source)


def test_the_key_changes_with_the_interpreter_and_numbas_settings():
    code = """
    import sys
    sys.version += {!r}
    from opskit.backends.cpu.compilation import _key
    print(_key("pass", "cpu"))
    """
    plain = run(code.format(""))
    assert run(code.format(""), NUMBA_NUM_THREADS=1, NUMBA_DISABLE_JIT=1) == plain
    assert run(code.format(" free-threading build")) != plain
    assert run(code.format(""), NUMBA_BOUNDSCHECK=1) != plain


@pytest.mark.skipif(os.name != "posix", reason="Windows makes up a home for any name")
def test_a_tilde_is_the_home_folder_or_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSKIT_CACHE_DIR", "~nobody-of-this-name/kernels")
    disk_cache.write("key", b"machine code")
    assert disk_cache.entries() == list(tmp_path.iterdir()) == []
    monkeypatch.setenv("OPSKIT_CACHE_DIR", "~/kernels")
    assert disk_cache.directory() == Path.home() / "kernels"


def test_warming_needs_a_writable_cache(folder):
    folder.write_text("a file where the folder should be")
    warming = start("-m", "opskit", "warm")
    assert f"cannot write {folder}" in warming.communicate()[1]
