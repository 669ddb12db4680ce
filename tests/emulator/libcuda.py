"""Puts the emulator behind the driver's C interface, beneath the real cuda-bindings and numba-cuda.

A process has one libcuda for life, so `install` must come before numba-cuda is imported.
"""

import ctypes
import re
import subprocess
import tempfile
from functools import cache, partial
from importlib import import_module, metadata
from pathlib import Path

_WORDS = re.compile(r"size_t|long long|CU(context|deviceptr|event|function|module|stream)(_v\d)?\b")


@cache
def emulator():
    return import_module("tests.emulator.driver").EmulatedDriver()


@cache
def _prototypes():
    """NVIDIA's own declarations of each function's parameters, by the version that brought them."""
    (header,) = (x for x in metadata.files("nvidia-cuda-runtime") if x.name == "cudaTypedefs.h")
    found = {}
    for name, version, parameters in re.findall(r"PFN_(\w+)_v(\d+)\)\((.*)\);", header.read_text()):
        found.setdefault(name, {})[int(version)] = [x for x in parameters.split(",") if x != "void"]
    return found


def _ctype(parameter):
    """Handles and untyped pointers become integers. Other pointers are where results go."""
    if "void" in parameter or "char" in parameter:
        return ctypes.c_uint64
    value = ctypes.c_float if "float" in parameter else ctypes.c_int
    value = ctypes.c_uint64 if _WORDS.search(parameter) else value
    return ctypes.POINTER(value) if "*" in parameter else value


@cache
def _callback(name, version):
    """cuda-core wants every function to be there. One that the emulator lacks fails if called."""
    versions = _prototypes()[name] if hasattr(emulator(), name) else {0: []}
    parameters = versions[max(x for x in versions if x <= version)]
    return ctypes.CFUNCTYPE(ctypes.c_int, *map(_ctype, parameters))(partial(emulator().call, name))


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)
def _look_up(name, version):
    return ctypes.cast(_callback(name.decode(), version), ctypes.c_void_p).value


@cache
def install():
    """The loader gives whoever asks for libcuda.so.1 a loaded library of that name."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_suffix(".c")
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library]
        subprocess.run(command, check=True)
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL(library), "look_up")
    slot.value = ctypes.cast(_look_up, ctypes.c_void_p).value
