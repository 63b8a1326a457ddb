"""Loads the NVIDIA driver's library: to call it, or only to learn whether it is there."""

import ctypes


def load_libcuda() -> ctypes.CDLL:
    """This does not start the driver, so the process may still fork."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise OSError(
            f"no NVIDIA driver ({error}). Install one, or in a container, pass the GPUs in"
        ) from None
