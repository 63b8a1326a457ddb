"""What the stand-in libraries share: the CUDA runtime's devices, streams and events."""

import sys
import threading
import time

from .machine import machine


def get_device():
    """The runtime's device is the driver's current context."""
    return (machine.thread.contexts or [0])[-1]


def set_device(ordinal):
    """Since CUDA 12, this starts a context on that device."""
    if not 0 <= ordinal < machine.options.devices:
        raise RuntimeError("CUDA error: invalid device ordinal")
    machine.contexts.add(ordinal)
    machine.thread.contexts[-1:] = [ordinal]


class OnDevice:
    """Leaving sets the device before, which is 0 on a thread that had none."""

    def __init__(self, ordinal):
        self.id, self._before = ordinal, threading.local()

    def __enter__(self):
        vars(self._before).setdefault("stack", []).append(get_device())
        set_device(self.id)
        return self

    def __exit__(self, *_):
        set_device(self._before.stack.pop())


def _by_product():
    frame = sys._getframe()
    while frame.f_globals["__name__"].partition(".")[0] in ("simulator", "cupy", "torch"):
        frame = frame.f_back
    name = frame.f_globals["__name__"]
    return name.startswith("aiocoll") and not name.startswith("aiocoll.testing")


def wait(work):
    """A test may block its own event loop."""
    if _by_product():
        machine.may_block("a wait in an array library")
    with machine.lock:
        machine.wait(work)
    if machine.sticky:
        raise RuntimeError(f"CUDA error {machine.sticky}")


def enqueue(stream, label, run=None, **details):
    with machine.lock:
        return machine.enqueue(stream, label, run, **details)


def synchronize_device(ordinal):
    if _by_product():
        machine.violate("the whole device was synchronised")
    for stream in list(machine.streams.values()):
        if stream.device == ordinal:
            wait(stream.last)


class Current(threading.local):
    """One library's current streams: one for each thread and device."""

    def __init__(self):
        self.streams = {}
        self.before = []


class Stream:
    current: Current

    def _open(self, device, *, blocking=False, handle=None):
        if handle is None:
            with machine.lock:
                machine.contexts.add(device)
                handle = machine.new_stream(device, blocking, "a user's stream").handle
        self._handle, self._device = handle, device
        return self

    @classmethod
    def _current(cls, device):
        return cls.current.streams.get(device) or cls.__new__(cls)._open(device, handle=0)

    @property
    def _stream(self):
        return machine.stream_of(self._handle, self._ordinal)

    @property
    def _ordinal(self):
        return get_device() if self._device is None else self._device

    def __eq__(self, other):
        return isinstance(other, Stream) and self._stream is other._stream

    def __hash__(self):
        return hash(self._handle)

    def __enter__(self):
        self.current.before.append((self._ordinal, self.current.streams.get(self._ordinal)))
        self.current.streams[self._ordinal] = self
        return self

    def __exit__(self, *_):
        device, stream = self.current.before.pop()
        self.current.streams[device] = stream

    def _idle(self):
        with machine.lock:
            return machine.observe(self._stream.last)

    def synchronize(self):
        wait(enqueue(self._stream, "a synchronize"))

    def wait_event(self, event):
        enqueue(self._stream, "a wait for an event", after=[event._work])


class Event:
    _work = None

    def __init__(self, *_, **__):
        self._time = None

    def _record(self, stream):
        self._work = enqueue(stream._stream, "a user's event", self._stamp)
        return self

    def _stamp(self):
        self._time = time.monotonic()

    def _done(self):
        with machine.lock:
            return machine.observe(self._work)

    def synchronize(self):
        wait(self._work)
