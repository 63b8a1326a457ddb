"""`Host`: what a rank has for the two levels of a group that has several ranks on some host."""

from functools import partial

from aiocoll import _native
from aiocoll._algorithms.compose import COLLECTIVES
from aiocoll._algorithms.composition import MESSAGES
from aiocoll._algorithms.topology import Topology
from aiocoll._core.future import WATCH
from aiocoll._core.outcomes import DONE, Done, Outcome, Received
from aiocoll.backend import Backend, Call


class NeighbourLeftError(ConnectionError):
    """A rank of this host has left its log. It has left the group's too, which says why."""


class Host:
    """``endpoint`` is on a log of this host's ranks alone, and None if there are no others.

    ``leaders`` is the engine once more, opened among the leaders for its collectives.
    """

    def __init__(
        self,
        topology: Topology,
        endpoint: _native.Endpoint | None,
        leaders: Backend | None,
    ) -> None:
        self.topology = topology
        self._endpoint = endpoint
        self._leaders = leaders
        self._numbers = {rank: number for number, rank in enumerate(topology.neighbours)}

    def router(self, engine: Backend, *, encrypted: bool) -> "Router":
        # Each launcher has an order of its own, so their calls must not meet.
        return Router(self, engine, *((None, b"encrypted") if encrypted else (self._leaders, b"")))

    def submit(self, call: Call, prefix: bytes) -> None:
        assert self._endpoint is not None and call.peer is not None
        peer, finish = self._numbers[call.peer], partial(_end, call)
        local = Call(
            call.kind, call.inputs, call.outputs, call.op, peer, prefix + call.key, "", finish
        )
        if outcome := self._endpoint.poll(self._endpoint.submit(local, None), WATCH):
            finish(outcome)

    def close(self) -> None:
        """Once this returns, no array is read or written through shared memory."""
        if self._endpoint is not None:
            self._endpoint.close(())


class Router(Backend):
    """Gives each call that `TwoLevels` makes to the host's log, or to one of the two engines."""

    def __init__(self, host: Host, engine: Backend, leaders: Backend | None, prefix: bytes) -> None:
        self._host, self._engine, self._leaders, self._prefix = host, engine, leaders, prefix
        self.collectives = COLLECTIVES.intersection(() if leaders is None else leaders.operations)

    def start(self, call: Call) -> None:
        if call.key:
            self._host.submit(call, self._prefix)
        elif call.kind in MESSAGES:
            self._engine.start(call)
        else:
            assert self._leaders is not None
            self._leaders.start(call)

    def close(self) -> None:
        try:
            if self._leaders is not None:
                self._leaders.close()
        finally:
            self._engine.close()


def _end(call: Call, outcome: Outcome = DONE, /) -> None:
    call.finish(DONE if isinstance(outcome, Done | Received) else NeighbourLeftError(outcome))
