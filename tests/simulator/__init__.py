"""A simulator of the CUDA driver and NCCL, behind a patched ``ctypes.CDLL``, for subprocesses.

    def scenario():                                   # at module level; may be async
        import cupy                                   # the stand-in
        with aiocoll.join(device=f"cuda:{rank}") as group: ...

    def test_it(simulate):                            # the fixture is in tests/cuda/conftest.py
        results = simulate(scenario, 2, devices=2)    # as `Ranks.run`; fails on any violation

`simulator.jobs.SimulatedRanks` is the same for `Ranks`. `Options` lists what can be chosen.

Work waits on its stream until a scheduler thread runs it. Two accesses to the same device bytes
that nothing orders are a violation on every schedule, and a free counts as a write. Reading a
device address from the host crashes. Ranks may be in one process or in many, and native threads
may call the driver and NCCL through function pointers.

A first launch of each collective and size class, and to or from each peer, stays in progress
until the other side has made its own. A device's communicators must take turns, in the same order
on all ranks, and it runs one of their kernels at a time. An aborted kernel lets its peers' kernels
finish over garbage.

The stand-in ``cupy`` and ``torch`` have the real names for making, slicing, copying and reading
arrays, for ``+ - *``, and for devices, streams and events. Reading an array waits only for the
current stream. `DLPackOnly` and `InterfaceOnly` wrap their arrays.

Below, a ``stream`` is a handle or a stand-in's stream, and None is the legacy default stream.
"""

import ctypes
import gc
import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from . import machine as _machine
from .arrays import DLPackOnly, InterfaceOnly
from .machine import Options, machine

__all__ = ["DLPackOnly", "InterfaceOnly", "Options"]

_HERE = Path(__file__).parent


def install(**options):
    """Once in a process, before anything loads the driver or imports an array library."""
    from . import driver, library, nccl

    chosen = Options(**options)
    _machine.start(chosen)
    ctypes.CDLL = library.patched(driver.LIBRARY, nccl.LIBRARY)
    for name in chosen.libraries:
        sys.path.insert(0, str(_HERE / "libraries" / f"with_{name}"))


def environment(**options):
    """The variables under which a child process, and its children, install it at start-up."""
    Options(**options)
    paths = [_HERE / "startup", _HERE.parent, os.environ.get("PYTHONPATH")]
    return {
        "SIMULATED_CUDA": json.dumps(options),
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
    }


def violations(*, leaks=False):
    """The races and misuse so far. With ``leaks``, also what the driver and NCCL still hold."""
    return [*machine.violations, *(_leaks() if leaks else ())]


def _leaks():
    # These are kept for the life of the process, on purpose.
    from aiocoll._cuda.device import Device
    from aiocoll._cuda.libraries import _home_stream
    from aiocoll._cuda.streams import _idle

    end = time.monotonic() + 3  # Groups are released in the background.
    while True:
        gc.collect()
        devices = [each for each in gc.get_objects() if type(each) is Device]
        kept = [[*each.spare_events, _home_stream(each)] for each in devices]
        with machine.lock:
            found = machine.leaks({each for pool in (*_idle.values(), *kept) for each in pool})
        if not found or time.monotonic() > end:
            return [f"leaked: {each}" for each in found]
        time.sleep(0.02)


def report():
    """What every stream and communicator waits for. A long stall prints this too."""
    with machine.lock:
        return machine.report()


def calls(name):
    """How often a function of the driver or of NCCL has been called."""
    return machine.calls[name]


def kernels():
    """The NCCL launches so far, each a list of calls such as ``"allreduce(4 float32, sum)"``."""
    return list(machine.kernels)


def contexts():
    """The devices on which this process has a context, which takes memory there."""
    return sorted(machine.contexts)


def limit_memory(free, device=0):
    """Leave this many bytes beyond what is in use or in a library's cache. None ends the limit."""
    memory = machine.memory
    memory.limits[device] = float("inf") if free is None else memory.reserved[device] + free


def pinned_bytes():
    return sum(len(each) for each in machine.memory.pinned.values())


def is_live(address):
    """Whether this device memory is still allocated."""
    block = machine.memory.find(address)
    return block is not None and block.live


def streams():
    """The handles of the live streams that were made through the driver: the product's."""
    return [each.handle for each in list(machine.streams.values()) if each.of_driver]


def idle(stream=None, device=0):
    """Whether all its work has run. Unlike a query, asking orders nothing."""
    return not machine.stream_of(stream, device).queue


def has_launched(device):
    """Whether work that has not run is on one of the product's streams there."""
    every = list(machine.streams.values())
    return any(each.of_driver and each.device == device and each.queue for each in every)


def hold(stream=None, device=0):
    """Run nothing more on this stream until `release`."""
    _allow(stream, device, 0)


def step(stream=None, device=0, count=1):
    """Let a held stream run this many more items. Waits and records count too."""
    _allow(stream, device, machine.stream_of(stream, device).allowance + count)


def release(stream=None, device=0):
    _allow(stream, device, float("inf"))


@contextmanager
def held(stream=None, device=0):
    hold(stream, device)
    try:
        yield
    finally:
        release(stream, device)


def _allow(stream, device, count):
    with machine.lock:
        machine.stream_of(stream, device).allowance = count
        machine.lock.notify_all()


def delay(seconds, stream=None, device=0):
    """Queue a kernel that takes this long, so that what is queued next is a slow producer."""
    with machine.lock:
        machine.delay(machine.stream_of(stream, device), seconds)


@contextmanager
def capturing(stream):
    """As if a graph were being captured on this stream, in global mode."""
    found = machine.stream_of(stream, 0)
    found.capturing = True
    try:
        yield
    finally:
        found.capturing = False


def fail(name, code, after=0):
    """Make one call of this function return ``code``, once ``after`` more have succeeded."""
    machine.faults[name] = (machine.calls[name] + after, code)


def break_context(code=700):
    """A sticky error: no more work runs, and the driver's calls return ``code``."""
    with machine.lock:
        machine.sticky = code
        machine.lock.notify_all()


def break_communicators(code=6):
    """Give this process's communicators an asynchronous error. Their kernels hang until abort."""
    with machine.lock:
        for each in machine.communicators.values():
            each.fail(code, "the simulated network failed")
