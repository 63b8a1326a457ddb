"""The real torch, with a CUDA device that is the simulator's.

A CPU build of torch gets a device guard and an allocator from device.cpp, and kernels from
kernels.py. So tensors, streams, events, futures, autograd, DDP and FSDP2 are torch's own, and the
simulator sees all that they queue. `build` it once, `load` it before torch is imported, and
`install` it after the simulator.
"""

import ctypes
import importlib.util
import subprocess
import sys
from pathlib import Path


def build(folder):
    home = Path(importlib.util.find_spec("torch").origin).parent
    source, library = Path(__file__).with_name("device.cpp"), Path(folder, "simulated_cuda.so")
    linked = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
    options = ["-std=c++20", "-shared", "-fPIC", "-DNDEBUG", f"-I{home}/include"]
    subprocess.run(["c++", *options, source, "-o", library, *linked], check=True)
    return str(library)


def load(library):
    assert "torch" not in sys.modules, "torch looks for its CUDA hooks only once"
    return ctypes.PyDLL(library)


def install(native):
    from . import kernels, streams

    streams.install(native)
    kernels.install(native)
