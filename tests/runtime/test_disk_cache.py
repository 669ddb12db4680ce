"""The kernel cache may be in any state."""

import os
from pathlib import Path

import pytest

from opskit.runtime import disk_cache
from tests.support.processes import finish, run, start

CALL = """
import numpy as np, opskit
from opskit.backends.cpu import compilation
compile_source, compiled = compilation.compile_source, []
compilation.compile_source = lambda *args: compiled.append(args) or compile_source(*args)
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
    assert len(others) == 2  # a kernel, and the two functions that launch it
    assert run(CALL) == "0"
    entry.write_bytes(entry.read_bytes()[:-100])
    assert run(CALL) == "1"
    assert run(CALL) == "0"


def test_an_unwritable_cache_is_done_without(folder):
    folder.write_text("a file where the folder should be")
    assert run(CALL) == "3"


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
