"""numba-cuda's private APIs, each with its reason. Importing this checks that they are there."""

import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np

from opskit.internals import private, unsupported
from opskit.internals.numba_internals import compiling, make_declarations
from opskit.ir.source import LAYOUT, SIGNATURE
from opskit.runtime.progress import announcing

try:
    import numba_cuda  # without which `numba.cuda` is the old target that Numba itself ships
    from cuda.bindings import driver as binding
    from cuda.core import Linker, LinkerOptions, ObjectCode

    import_module("numba.cuda")
except ImportError as error:
    raise ImportError(
        'running on a GPU needs the cuda extra: type pip install ".[cuda]" in a clone of opskit'
    ) from error

if numba.config.ENABLE_CUDASIM:
    raise RuntimeError("Numba's simulator cannot run opskit's kernels: unset NUMBA_ENABLE_CUDASIM")


def _changed(what: str) -> RuntimeError:
    return unsupported("numba_cuda", what)


def _private(module: str, path: str) -> Any:
    try:
        return private(f"numba.cuda.{module}", path)
    except RuntimeError as error:  # which would blame Numba
        raise _changed(f"it has no numba.cuda.{module}.{path}") from error


# The driver's functions raise these errors. The public API has no raw launch or module.
_driver = _private("cudadrv.driver", "driver")
_raise_status = _private("cudadrv.driver", "driver._check_cuda_python_error")
CudaAPIError = _private("cudadrv.driver", "CudaAPIError")
CudaDriverError = _private("cudadrv.error", "CudaDriverError")
CudaSupportError = _private("cudadrv.error", "CudaSupportError")

# `cuda.device_array` and `cuda.external_stream` would leave a context current on the thread.
DeviceNDArray = _private("cudadrv.devicearray", "DeviceNDArray")
_Stream = _private("cudadrv.driver", "Stream")
numba_context = numba.cuda.current_context

# The public `compile_ptx` takes no gufunc, and `guvectorize` no option against contraction.
_compile_ir = _private("cudadrv.nvvm", "compile_ir")
_Nvvm = _private("cudadrv.nvvm", "NVVM")
_compiler_lock = _private("core.compiler_lock", "global_compiler_lock")

# Numba passes an array as two owners, its size, item size, address, shape and strides. Here the
# owners, and the strides by which items share an operand, are the padding of zeros.
_FRAME = struct.Struct("16x5q 16x5q8xq 16x4q8x")
FRAME_BYTES = _FRAME.size


class _DefaultStream(_Stream):  # type: ignore[misc, valid-type]
    """An array with no stream exports none, which tells other libraries that nothing is queued.

    Yet an array whose stream is true no longer waits in `copy_to_host`. So this one is false.
    """

    def __bool__(self) -> bool:
        return False


class _Driver:
    """numba-cuda's functions of the driver, without the logging that doubles their time."""

    def __getattr__(self, name: str) -> Any:
        getattr(_driver, name)  # which starts the driver, or says why it cannot
        function = getattr(binding, name)

        def call(*args: Any) -> Any:
            if (returned := function(*args))[0]:
                _raise_status(name, returned)
            return returned[1] if len(returned) == 2 else returned[1:]

        setattr(self, name, call)
        return call


driver = _Driver()


def current_context() -> int | None:
    """The id of this thread's context. `driver` would log the lack of one as an error."""
    status, number = binding.cuCtxGetId(None)
    return None if status else int(number)


def numba_stream(handle: int) -> object:
    """A stream as Numba's arrays take it."""
    kind = _DefaultStream if handle == binding.CU_STREAM_LEGACY else _Stream
    return kind(binding.CUstream(handle), external=True)


def _check_stream_export() -> None:
    probe = DeviceNDArray((1,), (1,), np.uint8, numba_stream(binding.CU_STREAM_LEGACY), object())
    if probe.__cuda_array_interface__["stream"] != binding.CU_STREAM_LEGACY:
        raise _changed("its arrays cannot name the default stream")


_check_stream_export()


def is_reached(event: object) -> bool:
    """Whether the work before an event is done. `driver` would log each no as an error."""
    return bool(binding.cuEventQuery(event)[0] != binding.CUresult.CUDA_ERROR_NOT_READY)


def tool_versions() -> tuple[object, ...]:
    return numba_cuda.__version__, numba.__version__, _Nvvm().get_version()


@contextmanager
def _replaced(module: str, path: str, value: object) -> Iterator[None]:
    original = _private(module, path)
    holder, _, name = path.rpartition(".")
    owner = _private(module, holder) if holder else import_module(f"numba.cuda.{module}")
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@cache
def _import_array_support() -> None:
    """numba-cuda 0.30 overloads `np.row_stack`, which NumPy 2.5 has removed. Lend it that name."""
    lent = lambda arrays: None  # noqa: E731
    vars(np).setdefault("row_stack", lent)
    try:
        import_module("numba.cuda.np.arrayobj")
    finally:
        if vars(np)["row_stack"] is lent:
            del vars(np)["row_stack"]


def _llvm_modules(work: Callable[..., None], capability: tuple[int, int]) -> list[str]:
    """The IR of `work` as a gufunc. Left alone, Numba would go on to load it on a device."""
    device = SimpleNamespace(compute_capability=capability)
    with (
        _replaced("dispatcher", "get_current_device", lambda: device),
        _replaced("dispatcher", "_Kernel.bind", lambda kernel: None),
        _replaced("codegen", "CUDACodeLibrary.get_asm_str", lambda library: ""),
    ):
        gufunc = numba.guvectorize([SIGNATURE], LAYOUT, target="cuda")(work)
    try:
        ((_, dispatcher),) = gufunc.kernelmap.values()
        (kernel,) = dispatcher.overloads.values()
        return list(dict.fromkeys(kernel.library.llvm_strs))  # a helper is listed for each use
    except (AttributeError, ValueError) as error:
        raise _changed("its gufuncs keep their kernels elsewhere") from error


def compile_gufunc(source: str, capability: tuple[int, int], options: dict[str, object]) -> str:
    """The PTX of the gufunc in `source`, made with these options of NVVM's. It needs no device."""
    with _compiler_lock, compiling(source) as work, announcing(work):
        make_declarations()
        _import_array_support()
        modules = _llvm_modules(work, capability)
        code = _compile_ir(modules, arch="compute_{}{}".format(*capability), **options)
    ptx = code.decode().rstrip("\0")
    declared = re.findall(r"\.param (\S+)", ptx.partition(".entry")[2].partition(")")[0])
    if declared != [".u64"] * (FRAME_BYTES // 8):
        raise _changed("its kernels take arrays in another way")
    return ptx


def set_parameters(
    frame: Any, items: int, numbers: int, descriptor: int, length: int, errors: int
) -> None:
    """A gufunc's launch parameters. All items share a descriptor and the error flags.

    Calling the gufunc itself would choose the grid, and copy the operands to the device.
    """
    _FRAME.pack_into(
        frame, 0,
        items, 8, numbers, items, 8,
        items * length, 8, descriptor, items, length, 8,
        items, 1, errors, items,
    )  # fmt: skip


def link(ptx: str, capability: tuple[int, int], registers: int | None) -> bytes:
    """Machine code for a GPU of that compute capability. Empty if it needs more `registers`."""
    arch, warns = "sm_{}{}".format(*capability), "--warn-on-spills"
    options = LinkerOptions(
        arch=arch, max_register_count=registers, ptxas_options=warns, no_cache=True
    )
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    code = bytes(linker.link("cubin").code)
    return b"" if registers and "spilled" in linker.get_info_log() else code
