"""`Mailbox`: the notices that the ranks of a service send each other, in batches."""

import math
from collections import defaultdict
from typing import Any

import anyio
import msgspec
import numpy as np

from aiocoll._api.services.scope_calls import ScopeCalls
from aiocoll._core.call_keys import internal_key
from aiocoll._core.future import PEEK, WATCH, Future
from aiocoll._ops.steps import Plan
from aiocoll._runtime.dispatcher import Dispatcher
from aiocoll._runtime.operation import Operation
from aiocoll.backend import Buffer, Call

_TAG = internal_key(0)
_SIGNATURE = "notices"
_INLINED_BYTES = 4096  # Every log carries this much in a record.


class Kind:
    """What a notice says. Each comes with a number."""

    CALL = 0  # Run the sender's call with that number. The arguments come with it.
    CANCEL = 1  # End that call of the sender's.
    FAILED = 2  # That call of the receiver's has failed on the sender.
    WANT = 3  # The sender would like slots.
    GIVE = 4  # That many slots are now the receiver's.
    STAGE = 5  # The sender has reached that stage of the block's end.


Notice = tuple[int, int, list[bytearray] | None]

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Notice]).decode


class Mailbox:
    """What one rank sends to all arrives in its order, as does what it sends to one rank."""

    def __init__(self, dispatcher: Dispatcher, calls: ScopeCalls) -> None:
        self._calls = calls
        self._peers = [rank for rank in range(dispatcher.info.size) if rank != dispatcher.rank]
        self._to_all: list[Notice] = []
        self._to_one: defaultdict[int, list[Notice]] = defaultdict(list)
        self._due = anyio.Event()

    def announce(self, number: int, packed: list[Any] | None) -> None:
        """Its caller calls `flush`."""
        self._to_all.append((Kind.CALL, number, packed))

    def tell(self, kind: int, number: int = 0, to: int | None = None) -> None:
        """Send a notice to a rank, or to all others, with the rest of this turn of the loop."""
        (self._to_all if to is None else self._to_one[to]).append((kind, number, None))
        self._due.set()

    def flush(self) -> None:
        if not (self._to_all or self._to_one):
            return
        to_all, self._to_all = self._to_all, []
        shared = _encode(to_all)
        for peer in self._peers if to_all else list(self._to_one):
            own = self._to_one.pop(peer, None)
            batch = shared if own is None else _encode(to_all + own)
            plan = _send(batch, peer)
            sent = self._calls.start("send_object", _TAG, peer, plan, math.inf, None, Operation)
            # If it fails, so does the receive, which says why.
            sent._drive(PEEK if len(batch) <= _INLINED_BYTES else WATCH)

    async def keep_flushing(self) -> None:
        while True:
            await self._due.wait()
            self._due = anyio.Event()
            self.flush()

    def receive(self) -> Future[tuple[int, list[Notice]]]:
        """The next batch, and its sender. No later receive wants that if this is cancelled."""
        return self._calls.start("recv_object", _TAG, None, _receive(), math.inf, None, Operation)


def _send(batch: bytes, peer: int) -> Plan[None]:
    buffer = Buffer(np.frombuffer(batch, np.uint8), "uint8")
    yield Call("send", [buffer], peer=peer, signature=_SIGNATURE, encrypted=True)


def _receive() -> Plan[tuple[int, list[Notice]]]:
    received = yield Call("recv", peer=None, signature=_SIGNATURE, encrypted=True)
    return received.source, _decode(received.data)
