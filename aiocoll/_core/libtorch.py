"""Loads torch's library ahead of its import."""

import ctypes
import importlib.util
import os
import sys


def preload_torch() -> None:
    """Load torch's largest library without the GIL. Call it before importing torch on a thread.

    The import would hold the GIL meanwhile, and so stall every event loop. It never fails.
    """
    spec = None if "torch" in sys.modules else importlib.util.find_spec("torch")
    if spec is None or spec.origin is None or sys.platform != "linux":
        return
    folder = os.path.join(os.path.dirname(spec.origin), "lib")
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = ctypes.c_void_p
    # In torch's own order and modes. What fails here is left to the import.
    for name, mode in ("global_deps", os.RTLD_GLOBAL), ("cpu", os.RTLD_LOCAL):
        if not dlopen(os.fsencode(f"{folder}/libtorch_{name}.so"), os.RTLD_NOW | mode):
            return
