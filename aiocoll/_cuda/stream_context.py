"""Where a group's CUDA work runs."""

import dataclasses
import threading

from aiocoll._arrays.binding import Binding
from aiocoll._backends.opening import context_of
from aiocoll._control import ControlChannel
from aiocoll._core.locks import InterruptSafeEvent
from aiocoll._cuda.device import device_of
from aiocoll._cuda.streams import OwnedStream
from aiocoll.backend import Context, Gpu


class Interruption(InterruptSafeEvent):
    """An event that is set when the group ends, to stop every wait for other ranks."""

    def __init__(self) -> None:
        super().__init__()
        self._branches: list[threading.Event] = []

    def branch(self) -> threading.Event:
        """An event that is set with this one, and can also be set alone."""
        self._branches.append(branch := InterruptSafeEvent())
        if self.is_set():
            branch.set()
        return branch

    def set(self) -> None:
        super().set()
        for branch in self._branches:
            branch.set()


class StreamContext:
    """A rank's device, the group's stream on it, and the event that stops the waits there."""

    def __init__(self, binding: Binding, interrupted: Interruption) -> None:
        self.device = device_of(binding)
        self.stream = OwnedStream(self.device)
        self.interrupted = interrupted

    def for_engine(self, control: ControlChannel) -> Context:
        """Its event is its own, since the group may give one engine up and go on with another."""
        gpu = Gpu(ordinal=self.device.ordinal, uuid=self.device.uuid, stream=self.stream)
        interrupted = self.interrupted.branch()
        return dataclasses.replace(context_of(control), gpu=gpu, interrupted=interrupted)
