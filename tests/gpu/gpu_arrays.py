"""The few things that the scenarios do with an array library, spelled for each."""

import importlib
import importlib.util
import sys

import numpy as np

_CYCLES_A_SECOND = 2e9


def libraries(device):
    """The libraries here that have arrays on this device."""
    if device == "cpu":
        return ["numpy", *filter(_installed, ["torch"])]
    return [
        name
        for name in filter(_installed, ["cupy", "torch"])
        if importlib.import_module(name).cuda.is_available()
    ]


def _installed(name):
    return name in sys.modules or importlib.util.find_spec(name) is not None


def ordinal(device):
    return int(device.partition(":")[2])


def put(values, device, library):
    values = np.array(values)
    module = importlib.import_module(library)
    if library == "cupy":
        with module.cuda.Device(ordinal(device)):
            return module.asarray(values)
    return module.from_numpy(values).to(device) if library == "torch" else values


def fetch(array):
    if isinstance(array, np.ndarray):
        return array
    return array.cpu().numpy() if hasattr(array, "cpu") else array.get()


def count(library):
    cuda = importlib.import_module(library).cuda
    return cuda.runtime.getDeviceCount() if library == "cupy" else cuda.device_count()


def select(device, library):
    cuda = importlib.import_module(library).cuda
    (cuda.runtime.setDevice if library == "cupy" else cuda.set_device)(ordinal(device))


def side_stream(library):
    """A new stream, and what makes it current in a ``with`` block."""
    cuda = importlib.import_module(library).cuda
    stream = cuda.Stream(non_blocking=True) if library == "cupy" else cuda.Stream()
    return stream, stream if library == "cupy" else cuda.stream(stream)


def stall(library, seconds):
    """Keep the library's current stream busy for about that long. It needs torch."""
    import torch

    stream = torch.cuda.current_stream()
    if library == "cupy" and (handle := sys.modules["cupy"].cuda.get_current_stream().ptr):
        stream = torch.cuda.ExternalStream(handle)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))
