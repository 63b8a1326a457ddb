"""As much of CuPy as aiocoll reads, in plain attributes that cost almost nothing."""

import ctypes
from types import SimpleNamespace

import numpy as np

_driver = ctypes.CDLL("libcuda.so.1")


class Stream:
    """Only the null stream is ever current, since no work here runs on any."""

    def __init__(self, ptr=0, device_id=-1):
        self.ptr, self.device_id = ptr, device_id

    def use(self):
        pass


Stream.null = _NULL = Stream()


class Device:
    current = 0

    def __init__(self, ordinal=None):
        self.id = Device.current if ordinal is None else ordinal

    def use(self):
        """As CUDA's runtime does, it makes the device's primary context this thread's."""
        _driver.cuDevicePrimaryCtxRetain(ctypes.byref(context := ctypes.c_void_p()), self.id)
        _driver.cuCtxSetCurrent(context)
        Device.current = self.id

    def __enter__(self):
        assert self.id == Device.current

    def __exit__(self, *error):
        pass


class ndarray:
    def __init__(self, host):
        self.host, self.device = host, Device()
        self.data = SimpleNamespace(ptr=host.ctypes.data)
        for name in "shape", "strides", "dtype", "size", "nbytes", "ndim", "itemsize", "flags":
            setattr(self, name, getattr(host, name))


def empty(shape, dtype):
    return ndarray(np.empty(shape, dtype))


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    ExternalStream=Stream,
    get_current_stream=lambda ordinal=-1: _NULL,
)
