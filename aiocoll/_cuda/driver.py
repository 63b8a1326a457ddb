"""The few calls of the CUDA driver that aiocoll makes. None waits for the whole device."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, Final, TypeVar

from aiocoll._core.libcuda import load_libcuda

T = TypeVar("T", c_int, c_uint64, c_void_p)

NOT_READY: Final = 600
LEGACY_STREAM: Final = 1
PER_THREAD_STREAM: Final = 2


class Copy2D(ctypes.Structure):
    """The driver's CUDA_MEMCPY2D."""

    _fields_ = (
        ("srcXInBytes", c_size_t),
        ("srcY", c_size_t),
        ("srcMemoryType", c_int),
        ("srcHost", c_void_p),
        ("srcDevice", c_uint64),
        ("srcArray", c_void_p),
        ("srcPitch", c_size_t),
        ("dstXInBytes", c_size_t),
        ("dstY", c_size_t),
        ("dstMemoryType", c_int),
        ("dstHost", c_void_p),
        ("dstDevice", c_uint64),
        ("dstArray", c_void_p),
        ("dstPitch", c_size_t),
        ("WidthInBytes", c_size_t),
        ("Height", c_size_t),
    )


_HANDLE = c_void_p
PROTOTYPES: Final[dict[str, tuple[Any, ...]]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetUuid_v2": (c_void_p, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(_HANDLE), c_int),
    "cuCtxGetCurrent": (POINTER(_HANDLE),),
    "cuCtxSetCurrent": (_HANDLE,),
    "cuCtxPushCurrent_v2": (_HANDLE,),
    "cuCtxPopCurrent_v2": (POINTER(_HANDLE),),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuPointerGetAttribute": (c_void_p, c_int, c_uint64),
    "cuStreamCreate": (POINTER(_HANDLE), c_uint),
    "cuStreamDestroy_v2": (_HANDLE,),
    "cuStreamIsCapturing": (_HANDLE, POINTER(c_int)),
    "cuStreamWaitEvent": (_HANDLE, _HANDLE, c_uint),
    "cuEventCreate": (POINTER(_HANDLE), c_uint),
    "cuEventDestroy_v2": (_HANDLE,),
    "cuEventRecord": (_HANDLE, _HANDLE),
    "cuEventQuery": (_HANDLE,),
    "cuEventSynchronize": (_HANDLE,),
    "cuMemAllocAsync": (POINTER(c_uint64), c_size_t, _HANDLE),
    "cuMemFreeAsync": (c_uint64, _HANDLE),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemcpyAsync": (c_uint64, c_uint64, c_size_t, _HANDLE),
    "cuMemcpy2DAsync_v2": (POINTER(Copy2D), _HANDLE),
}


class CudaError(RuntimeError):
    """The driver is missing, or one of its calls failed."""


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = load_libcuda()
    except OSError as error:
        raise CudaError(f"there is {error}") from None
    for name, arguments in PROTOTYPES.items():
        if not hasattr(library, name):
            raise CudaError(f"the NVIDIA driver lacks {name}. Install one for CUDA 12")
        getattr(library, name).argtypes = arguments
    if code := library.cuInit(0):
        raise CudaError(
            f"the NVIDIA driver does not start: {_explain(library, code)}. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, and start processes with spawn, not fork"
        )
    return library


def _explain(library: ctypes.CDLL, code: int) -> str:
    library.cuGetErrorString(code, ctypes.byref(text := c_char_p()))
    return f"{(text.value or b'unknown error').decode()} ({code})"


def call(name: str, *arguments: object, tolerating: int = 0) -> bool:
    """Whether it succeeded. It raises for any error but the one that it is ``tolerating``."""
    if (code := getattr(_library(), name)(*arguments)) not in (0, tolerating):
        raise CudaError(f"{name} failed: {_explain(_library(), code)}")
    return not code


def address_of(name: str) -> int:
    """For native code to call."""
    return ctypes.cast(getattr(_library(), name), c_void_p).value or 0


def fetch(name: str, kind: type[T], *arguments: object) -> int:
    """Call a function whose first argument receives its result."""
    result = kind()
    call(name, ctypes.byref(result), *arguments)
    return result.value or 0
