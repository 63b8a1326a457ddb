"""Loads libucc, once for the process, and keeps it and UCX from changing the process."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from . import _abi, _finding, _log, _network
from ._abi import ffi

_AT_LOAD = {
    # UCX would handle SIGHUP, and the signals of a crash.
    "UCX_DEBUG_SIGNO": "0",
    "UCX_HANDLE_ERRORS": "none",
    "UCX_VFS_ENABLE": "n",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCC_CLS": "basic",
    "UCC_CL_BASIC_TLS": "ucp",
    # Pieces that stay in the cache, and need no scratch memory of the array's size.
    "UCC_TL_UCP_ALLREDUCE_SRA_KN_PIPELINE": "thresh=1M:fragsize=512K:nfrags=2:pdepth=2:ordered",
}

_lock = threading.RLock()
_loaded: dict[str, "Library"] = {}


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


@contextlib.contextmanager
def settings(forced: Mapping[str, str], defaults: Mapping[str, str]) -> Iterator[None]:
    """UCX takes its settings only from the C environment. ``os.environ`` never shows them."""
    with _lock:
        chosen = {name: value for name, value in defaults.items() if name not in os.environ}
        chosen.update(forced)
        try:
            for name, value in chosen.items():
                os.putenv(name, value)
            yield
        finally:
            for name in chosen:
                if name in os.environ:
                    os.putenv(name, os.environ[name])
                else:
                    os.unsetenv(name)


def load() -> "Library":
    path = _finding.find_library()
    defaults = dict(_AT_LOAD)
    if "UCX_NET_DEVICES" not in os.environ and not _network.rdma_devices():
        # Only RDMA gains from UCX's patching of malloc and mmap.
        defaults["UCX_MEM_EVENTS"] = "n"
    with _lock:
        if path not in _loaded:
            with settings(_log.settings(), defaults):
                _loaded[path] = Library(path)
        return _loaded[path]


class Library:
    """Never finalised: its memory pools are shared by all the groups of the process."""

    def __init__(self, path: str) -> None:
        try:
            self.c: Any = ffi.dlopen(path, ffi.RTLD_NOW | ffi.RTLD_NODELETE)
            get_version = self.c.ucc_get_version
        except (OSError, AttributeError) as error:
            remedy = "Reinstall it, or set AIOCOLL_UCC_LIBRARY to another"
            raise _finding.Unusable(f"{path} does not load as UCC ({error}). {remedy}") from None
        numbers = ffi.new("unsigned[3]")
        get_version(numbers, numbers + 1, numbers + 2)
        major, minor, _ = numbers
        _finding.check_version(path, major, minor)
        self.version = f"{major}.{minor}"

        config, handle = ffi.new("void **"), ffi.new("void **")
        params = ffi.new("ucc_lib_params_t *")
        params.mask = _abi.UCC_LIB_PARAM_FIELD_THREAD_MODE
        params.thread_mode = _abi.UCC_THREAD_MULTIPLE
        self.check(self.c.ucc_lib_config_read(ffi.NULL, ffi.NULL, config), "read its settings")
        status = self.c.ucc_init_version(major, minor, params, config[0], handle)
        self.c.ucc_lib_config_release(config[0])
        self.check(status, "start")
        self.handle = handle[0]
        # UCC has loaded its UCX by now.
        self.ucx: Any = ffi.dlopen("libucp.so.0", ffi.RTLD_NOW | ffi.RTLD_NOLOAD)
        self.ucx.ucp_get_version(numbers, numbers + 1, numbers + 2)
        self.ucx_version: tuple[int, int] = numbers[0], numbers[1]
        _finding.check_ucx_version(path, *self.ucx_version)
        if self.ucx_version < (1, 22):
            # Without them it has no registration cache, and crashes when a large send fails.
            ucm = ffi.dlopen("libucm.so.0", ffi.RTLD_NOW | ffi.RTLD_NOLOAD)
            ucm.ucm_global_opts.enable_events = 1
        _log.install(self.c, self.ucx)

    def takes_cuda(self) -> bool:
        """Whether UCC's modules for CUDA memory and kernels have started, and UCX's has loaded."""
        try:
            ffi.dlopen("libuct_cuda.so.0", ffi.RTLD_NOW | ffi.RTLD_NOLOAD)
            memory = self.c.ucc_mc_available(_abi.MEMORY_TYPES["cuda"])
            kernels = self.c.ucc_ec_available(_abi.UCC_EE_CUDA_STREAM)
        except (OSError, AttributeError):
            return False
        return bool(memory == kernels == _abi.UCC_OK)

    def check(self, status: int, action: str, *, moves_data: bool = False) -> int:
        """Raise if a function failed. One that ``moves_data`` has also if it logged an error."""
        logged = _log.take_errors()
        if status < 0 or (logged and moves_data):
            reason = logged[0] if logged else ffi.string(self.c.ucc_status_string(status)).decode()
            raise RuntimeError(f"UCC failed to {action}: {reason}. UCC_LOG_LEVEL=info says more")
        return status
