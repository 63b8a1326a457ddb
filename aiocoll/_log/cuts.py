"""`Cuts`: how the ranks come to agree that the path between two hosts has failed.

Between spokes, a rank whose slice stands still has all ranks look at their paths, and the hub
breaks the group over a cut that one reports. At the hub's own host it is the control channel that
breaks it, by giving one end up. A third host bears witness beforehand that both are alive, so that
both can be named, and the smaller is the one to go.
"""

import asyncio
import itertools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import msgspec

from aiocoll._control import ControlChannel
from aiocoll._core.outcomes import Lost
from aiocoll._log.paths import STEPS, Paths

# In steps. The hub's heartbeats are 1.6 apart.
_HUB_SILENCE = 2.4


class Stalled(msgspec.Struct, array_like=True, tag=3):
    """To the hub, and on to all: a slice stands still. Only a sender may be able to see why."""

    allowance: float


class Unreachable(msgspec.Struct, array_like=True, tag=4):
    """To the hub: the sender is cut off from this host."""

    host: int


class Deaf(msgspec.Struct, array_like=True, tag=5, frozen=True):
    """To the hub by way of a witness, and on to all: a live rank here does not hear the hub."""

    host: int
    hubs_host: int


Message = Stalled | Unreachable | Deaf
_encode = msgspec.msgpack.encode


class Cuts:
    """For the reactor, but for `ends_of`. ``announce`` breaks the group."""

    def __init__(
        self, control: ControlChannel, paths: Paths, announce: Callable[[Sequence[int]], None]
    ) -> None:
        self._control = control
        self._paths = paths
        self._announce = announce
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._slices: set[int] = set()
        self._stopped = False
        self._allowances: list[float] = []  # On the hub: of the stalled ranks, since the last tick.
        self._deaf: dict[Deaf, int] = {}  # With how many steps ago the hub confirmed it.
        paths.on_cut = self.report

    def tick(self, slices: set[int]) -> None:
        """Call it about once a step, with the slices that the engine has."""
        if self._stopped or not self._paths.watched:
            return
        if self._slices & slices:
            self._control.send_to_hub(_encode(Stalled(self._paths.own_allowance)))
            self._paths.watch()
        if self._allowances:
            self._tell_all(Stalled(max(self._allowances)))
        self._slices, self._allowances = slices, []
        if self._hub_is_silent():
            self._start(self._call_witness)

    def stop(self, lost: Sequence[int]) -> None:
        """The log has closed, perhaps because of ``lost``."""
        self._stopped = True
        if self._deaf:  # The choice holds until the control channel has had its time.
            seconds = STEPS * self._paths.step
            asyncio.get_running_loop().call_later(seconds, self._control.give_way, (), ())
        self._paths.stop(self.ends_of(Lost(tuple(lost))))
        for task in self._tasks.values():
            task.cancel()

    def report(self, host: int) -> None:
        self._control.send_to_hub(_encode(Unreachable(host)))

    def ends_of(self, loss: Lost) -> tuple[int, ...]:
        """The two hosts, if a cut is the reason for this loss."""
        if loss.ends or not self._deaf:
            return loss.ends
        hosts = {self._paths.host_of[rank] for rank in loss.ranks}
        found = [(each.hubs_host, each.host) for each in list(self._deaf)]
        return next((ends for ends in found if hosts <= set(ends)), ())

    def from_rank(self, rank: int, message: Message) -> None:
        if isinstance(message, Unreachable):
            self._start(self._confirm_cut, self._paths.host_of[rank], message.host)
        elif isinstance(message, Deaf):
            self._start(self._confirm_deaf, message)
        elif not self._stopped:
            self._allowances.append(message.allowance)

    def from_hub(self, message: Message) -> None:
        if self._stopped:
            return
        if isinstance(message, Deaf):
            self._deaf[message] = 0
            self._choose_end()
            self._start(self._forget_deaf)
        elif isinstance(message, Stalled):
            self._paths.shared_allowance = message.allowance
            self._paths.watch()

    def witness(self, message: Deaf) -> bool:
        """Pass a rank's word on, and say whether the hub has confirmed it."""
        self._control.send_to_hub(_encode(message))
        return message in self._deaf

    def _start(self, job: Callable[..., Coroutine[Any, Any, None]], *arguments: object) -> None:
        """Unless the same job is under way. Ranks repeat what they say."""
        task = self._tasks.get(job.__name__)
        if not self._stopped and (task is None or task.done()):
            self._tasks[job.__name__] = asyncio.create_task(job(*arguments))

    def _tell_all(self, message: Message) -> None:
        self._control.send_from_hub(range(self._control.size), _encode(message))

    def _choose_end(self) -> None:
        paths, control = self._paths, self._control
        if control.hub == control.rank:
            deaf = {rank for each in self._deaf for rank in paths.ranks_on(each.host)}
            there, here = deaf - set(control.gone), set(paths.ranks_on(paths.own_host))
            control.give_way(there if len(there) > len(here - set(control.gone)) else (), here)

    def _hub_is_silent(self) -> bool:
        return self._control.hub_silence() >= _HUB_SILENCE * self._paths.step

    async def _confirm_cut(self, *ends: int) -> None:
        # A host that the hub cannot reach either may be down. The control channel names that.
        if await self._paths.answer(ends, STEPS):
            self._announce(Lost.between(*ends).ranks)

    async def _confirm_deaf(self, message: Deaf) -> None:
        # If a probe gets through, it was this process that stood still.
        if not await self._paths.answer([message.host], 1):
            self._tell_all(message)

    async def _call_witness(self) -> None:
        paths, control = self._paths, self._control
        ends = paths.own_host, paths.host_of[control.hub]
        witnesses = [ranks[0] for host, ranks in paths.live_ranks().items() if host not in ends]
        for witness in itertools.cycle(witnesses if ends[0] != ends[1] else []):
            if not self._hub_is_silent():
                return
            if await control.ask(witness, _encode(Deaf(*ends)), 2 * paths.step):
                self.from_hub(Deaf(*ends))
            await asyncio.sleep(paths.step / 2)

    async def _forget_deaf(self) -> None:
        """The path may have healed. If not, the control channel has named a loss by now."""
        while self._deaf:
            await asyncio.sleep(self._paths.step)
            self._deaf = {each: steps + 1 for each, steps in self._deaf.items() if steps < STEPS}
            self._choose_end()
