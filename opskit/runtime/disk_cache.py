"""The disk cache of machine code: one checksummed file for each kernel, replaced atomically.

It is only ever a shortcut. Whatever cannot be read, trusted or written is compiled again.
"""

import hashlib
import os
import platform
import re
import stat
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

SUFFIX = ".kernel"
LIMIT = 256 * 2**20  # bytes
HEADROOM = LIMIT // 32  # what eviction leaves free, and a process writes before it looks again
# Numba compiles bytecode, and compiled code knows the layout of Python's and NumPy's objects.
_INTERPRETER = sys.version, sys.implementation.cache_tag, platform.machine(), np.__version__
_PACKAGE = Path(__file__).parent.parent
_IMPORT = re.compile(r"^from (opskit[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_room: dict[Path, int] = {}  # the bytes that this process may yet write to a folder unchecked


def directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.path.expanduser(os.environ.get("OPSKIT_CACHE_DIR") or Path(home, "opskit"))
    # A user without a home gets no cache, rather than a folder named ~ wherever they are.
    return Path(os.devnull if folder.startswith("~") else folder)


# Read as the compiler is imported: a later edit or upgrade is not what this process runs.
SOURCES = {
    ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts): path.read_text("utf-8")
    for path in _PACKAGE.rglob("*.py")
}


def _imported_by(source: str) -> set[str]:
    found = set()
    for module, names in _IMPORT.findall(source):
        found |= {module, *(f"{module}.{name}" for name in re.findall(r"\w+", names))}
    return found & SOURCES.keys()


@cache
def _module_digest(module: str) -> str:
    return key_of(SOURCES[module])


def key_of(source: str, *setting: object) -> str:
    """A name for what `source` compiles to, which changes with any helper that it imports."""
    helpers = [_module_digest(module) for module in sorted(_imported_by(source))]
    return hashlib.sha256(repr((source, helpers, _INTERPRETER, setting)).encode()).hexdigest()[:40]


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    """The file is about to be executed, so nobody but the user and root may have written it."""
    if os.name != "posix":
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read(key: str) -> bytes | None:
    with suppress(OSError), open(directory() / (key + SUFFIX), "rb") as file:
        checksum, payload = file.read(32), file.read()
        if _is_private(os.fstat(file.fileno())) and checksum == _checksum(key, payload):
            with suppress(OSError):  # a read-only cache is still of use
                os.utime(file.name)  # access times are seldom kept
            return payload
    return None


def usage() -> dict[Path, os.stat_result]:
    """Each entry's status, less any that another process removes meanwhile."""
    found = {}
    for entry in entries():
        with suppress(OSError):
            found[entry] = entry.stat()
    return found


def _evict() -> None:
    """No lock is needed: a reader keeps a file that it has opened, and compiles one it has not."""
    room = LIMIT - HEADROOM
    for entry, status in sorted(usage().items(), key=lambda item: -item[1].st_mtime_ns):
        if (room := room - status.st_size) < 0:
            with suppress(OSError):
                entry.unlink()


def write(key: str, payload: bytes) -> None:
    with suppress(OSError):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            draft = Path(private, key)
            draft.write_bytes(_checksum(key, payload) + payload)
            draft.chmod(0o644)
            size = draft.stat().st_size
            draft.replace(folder / (key + SUFFIX))
        _room[folder] = _room.get(folder, 0) - size
        if _room[folder] < 0:
            _room[folder] = HEADROOM
            _evict()


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    payload = read(key)
    if payload is None:
        write(key, payload := make())
    return payload


def entries() -> list[Path]:
    return list(directory().glob(f"*{SUFFIX}"))
