"""The few calls of NCCL that the backend makes, as nccl.h declares them."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from typing import Any, Final

from . import _finding

SUCCESS: Final = 0
CUDA_ERROR: Final = 1
IN_PROGRESS: Final = 7
_INTEGERS = "int8", "uint8", "int32", "uint32", "int64", "uint64"
_FLOATS = "float16", "float32", "float64", "bfloat16"
DTYPES: Final = {name: code for code, name in enumerate(_INTEGERS + _FLOATS)}
OPS: Final = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}

_MAGIC = 0xCAFEBEEF
_UNSET = -(2**31)


class UniqueId(ctypes.Structure):
    """NCCL's ncclUniqueId."""

    _fields_ = (("internal", c_ubyte * 128),)  # As c_char it would end at the first NUL.


class Config(ctypes.Structure):
    """The oldest release's ncclConfig_t. Later ones copy ``size`` bytes over their defaults."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cgaClusterSize", c_int),
        ("minCTAs", c_int),
        ("maxCTAs", c_int),
        ("netName", c_char_p),
        ("splitShare", c_int),
        ("trafficClass", c_int),
    )


def non_blocking() -> Config:
    head = ctypes.sizeof(Config), _MAGIC, _finding.OLDEST
    return Config(*head, 0, _UNSET, _UNSET, _UNSET, None, _UNSET, _UNSET)


_COMM = _STREAM = c_void_p
_DATA = (c_void_p, c_void_p, c_size_t, c_int)
PROTOTYPES: Final[dict[str, tuple[Any, ...]]] = {
    "ncclGetVersion": (POINTER(c_int),),
    "ncclGetErrorString": (c_int,),
    "ncclGetLastError": (_COMM,),
    "ncclGetUniqueId": (POINTER(UniqueId),),
    "ncclCommInitRankConfig": (POINTER(_COMM), c_int, UniqueId, c_int, POINTER(Config)),
    "ncclCommGetAsyncError": (_COMM, POINTER(c_int)),
    "ncclCommCount": (_COMM, POINTER(c_int)),
    "ncclCommFinalize": (_COMM,),
    "ncclCommDestroy": (_COMM,),
    "ncclCommAbort": (_COMM,),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclAllReduce": (*_DATA, c_int, _COMM, _STREAM),
    "ncclReduce": (*_DATA, c_int, c_int, _COMM, _STREAM),
    "ncclReduceScatter": (*_DATA, c_int, _COMM, _STREAM),
    "ncclBroadcast": (*_DATA, c_int, _COMM, _STREAM),
    "ncclAllGather": (*_DATA, _COMM, _STREAM),
    "ncclSend": (c_void_p, c_size_t, c_int, c_int, _COMM, _STREAM),
    "ncclRecv": (c_void_p, c_size_t, c_int, c_int, _COMM, _STREAM),
}
_GIVE_TEXT = ("ncclGetErrorString", "ncclGetLastError")


class NcclError(RuntimeError):
    """A call to NCCL failed with ``code``."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Library:
    """A loaded libnccl."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._c = ctypes.CDLL(path)
            # First, as age explains a missing symbol better.
            self._c.ncclGetVersion(ctypes.byref(version := c_int()))
            _finding.check_version(path, version.value)
            for name, arguments in PROTOTYPES.items():
                function = getattr(self._c, name)
                function.argtypes = arguments
                function.restype = c_char_p if name in _GIVE_TEXT else c_int
        except (OSError, AttributeError) as error:
            message = f"{path} does not load as NCCL ({error}). {_finding.REMEDY}"
            raise _finding.Unusable(message) from None
        self.version = version.value
        self._addresses = {
            name: ctypes.cast(getattr(self._c, name), c_void_p).value or 0 for name in PROTOTYPES
        }

    def call(self, name: str, *arguments: object) -> None:
        """The work may still be in progress afterwards."""
        if (code := getattr(self._c, name)(*arguments)) not in (SUCCESS, IN_PROGRESS):
            raise self.error(name, code)

    def address_of(self, name: str) -> int:
        return self._addresses[name]

    def error(self, what: str, code: int) -> NcclError:
        texts = self._c.ncclGetErrorString(code), self._c.ncclGetLastError(None)
        why = ": ".join(text.decode(errors="replace").strip() for text in texts if text)
        return NcclError(f"{what} failed with NCCL error {code}: {why}", code)

    def new_unique_id(self) -> bytes:
        """Each starts a thread that listens until the id is used, so make none in vain."""
        unique = UniqueId()
        self.call("ncclGetUniqueId", ctypes.byref(unique))
        return bytes(unique)


def this_context() -> Callable[[], object]:
    """A function that gives its thread the CUDA context of this one."""
    driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    return functools.partial(driver.cuCtxSetCurrent, context)


@functools.cache
def load() -> Library:
    return Library(_finding.find_library())
