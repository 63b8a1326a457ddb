"""`JoinTurn`: a turn on the device for a group that is still joining, and so has no scheduler."""

import threading
from collections.abc import Callable

from aiocoll._cuda import device_order
from aiocoll._cuda.device import Event
from aiocoll._cuda.launch_order import Launch
from aiocoll._cuda.stream_context import StreamContext
from aiocoll.backend import Context

_CHECK_SECONDS = 0.05


class JoinTurn:
    """An engine's proof launches kernels, which must keep to the device's order like any others."""

    def __init__(self, group_id: str, gpu: StreamContext) -> None:
        self.group_id = group_id
        self._gpu = gpu
        self._order: device_order.DeviceOrder | None = None
        self._woken = threading.Event()

    def wake(self) -> None:
        self._woken.set()

    def share_device(self, give_up: Callable[[], object]) -> None:
        """It launches nothing without a place."""

    def take(self, context: Context) -> None:
        """On all the group's ranks. It blocks until the turn has come."""
        gpu, interrupted = self._gpu, context.interrupted.is_set
        order, others = device_order.enter(gpu.device.ordinal, self)
        self._order = order
        for other in others:
            other.share_device(interrupted)
        entry = order.propose(self, Launch(-1), (self.group_id, (), -1))
        order.settle(entry, max(map(int, context.exchange(b"%d" % entry.place))))
        while not (interrupted() or order.take(self, lambda _: True)):
            self._woken.wait(_CHECK_SECONDS)
            self._woken.clear()
        if interrupted():
            raise InterruptedError("the join ended while another group was at work on its GPU")
        if (last := order.last_stream) is not None:
            with gpu.device.in_background():
                Event(gpu.device, last[1]).precede(gpu.stream)

    def leave(self) -> None:
        """Once the proof's kernels have ended, or its engine has been aborted."""
        order, self._order = self._order, None
        if order is not None:
            order.drop(self)
            order.pass_turn(self)
            order.leave(self)
