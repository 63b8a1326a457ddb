"""`Placing`: how the ranks of one launch agree on its place in their devices' orders."""

from collections.abc import Sequence

from aiocoll._core.outcomes import Withdrawn
from aiocoll._core.threads import run_soon
from aiocoll._cuda.agreements import Agreements
from aiocoll._cuda.device import Device, Event
from aiocoll._cuda.device_order import DeviceOrder, Entry
from aiocoll._cuda.libraries import scratch
from aiocoll._cuda.streams import SpareStream


class Placing:
    """Takes a launch from this rank's proposal to its final place. `start` it with no lock held.

    A receiver that has yet to find room says so, with the lowest bit of its proposal. The place
    comes first, since an allocation may wait for the kernels of all lower places.
    """

    def __init__(
        self, agreements: Agreements, device: Device, order: DeviceOrder, entry: Entry
    ) -> None:
        self._agreements, self._device, self._order, self._entry = agreements, device, order, entry
        self._launch = entry.launch
        self._part = part = entry.launch.parts[-1]
        self._lacks_room = part.call.kind == "recv" and not (part.call.outputs or part.from_host)

    def start(self) -> None:
        proposal = 2 * self._entry.place + self._lacks_room
        self._agreements.compare(self._launch, proposal, self._placed)

    def _placed(self, proposals: list[int]) -> None:
        self._order.raise_to(self._entry, max(proposals) // 2)
        if self._lacks_room:
            run_soon(self._make_room)
        elif any(each % 2 for each in proposals):
            self._agreements.compare(self._launch, 0, self._settle)
        else:
            self._settle(())

    def _make_room(self) -> None:
        """On a worker. Running out of memory here fails only this message."""
        device, part, failed = self._device, self._part, False
        try:
            # Not on the group's stream, which only whoever launches may add to.
            with device.in_background():
                spare = SpareStream(device)
                part.room = scratch(part.nbytes, device, spare.handle)
                part.room_ready = Event(device, spare.handle)
        except Exception as error:
            failed, part.outcome = True, error
        self._agreements.compare(self._launch, failed, self._settle)

    def _settle(self, no_room: Sequence[int]) -> None:
        launch = self._launch
        if any(no_room) and (sent := launch.parts[0]).call.kind == "send":
            assert sent.peer is not None
            sent.outcome = Withdrawn(sent.peer, "refused", (), "it has no GPU memory for it")
        self._order.settle(self._entry, self._entry.place)
