"""Agrees on an address and a token through one of torch's stores.

A store outlives joins and restarted workers, so nothing found in it is believed as it stands.
Rank 0 opens a round under a random name; each other rank leaves a card in that round, and is
invited under a random name of its own. A card may be that of a join that was given up, so rank 0
answers new ones for as long as it is joining. Keys are polled, because a store's blocking calls
hold its connection against every other thread, and cannot be cancelled.
"""

import asyncio
import os
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from aiocoll._control import JoinSpec, network
from aiocoll._control.address import Address, parse_address
from aiocoll._errors import RendezvousError, name_ranks
from aiocoll._folders import socket_root
from aiocoll._launchers.one_host import job_socket
from aiocoll._workers import run_alone

_MIN_PAUSE, _MAX_PAUSE = 0.002, 0.25
_MIN_CONNECT_SECONDS, _MAX_CONNECT_SECONDS = 1.0, 300.0
_MIN_JOIN_SECONDS = 1.0


@dataclass(frozen=True)
class SharedStore:
    connect: Callable[[float], Any]  # It may block, for about that many seconds.
    prefix: str
    host: str  # One that every rank can reach, if the store does not name its own.


class _Card(msgspec.Struct):
    reply_key: str
    network: str
    files: str
    landmark: str


class _Invitation(msgspec.Struct):
    address: str
    token: str | None


@asynccontextmanager
async def introduced(spec: JoinSpec, shared: SharedStore) -> AsyncIterator[JoinSpec]:
    """Complete ``spec``. Its address is kept from other jobs until the block ends."""
    introduction = _Introduction(spec, shared)
    running = run_alone(introduction.run, "aiocoll-store")
    try:
        complete = await asyncio.wrap_future(running)
        if spec.rank == 0:
            run_alone(introduction.answer_retries, "aiocoll-store")
        yield complete
    finally:
        introduction.given_up.set()
        running.add_done_callback(lambda _: introduction.held.close())


class _Introduction:
    def __init__(self, spec: JoinSpec, shared: SharedStore) -> None:
        self.given_up = threading.Event()
        self.held = ExitStack()
        self._spec = spec
        self._shared = shared
        self._round_key = f"{shared.prefix}/round/{spec.name.encode(errors='replace').hex()}"
        self._began = time.monotonic()
        self._invited: dict[str, _Card] = {}  # By the key that each card was left at.
        self._invitation = b""

    def run(self) -> JoinSpec:
        spec = self._spec
        try:
            patience = min(max(spec.join_timeout, _MIN_CONNECT_SECONDS), _MAX_CONNECT_SECONDS)
            self._store = self._shared.connect(patience)
            invitation = self._invite() if spec.rank == 0 else self._ask()
        except (RuntimeError, OSError, ImportError) as error:
            raise RendezvousError(
                f"rank {spec.rank} could not join group {spec.name!r} through torch's store: "
                f"{error}"
            ) from None
        left = spec.join_timeout - (time.monotonic() - self._began)
        return replace(
            spec,
            address=parse_address(invitation.address),
            token=spec.token or invitation.token,
            join_timeout=max(left, min(spec.join_timeout, _MIN_JOIN_SECONDS)),
        )

    def answer_retries(self) -> None:
        """Invite a rank that tries again, and take back the invitation that it had left unread."""
        store = self._store
        with suppress(RuntimeError, OSError):  # The join needs the store no longer.
            while not self.given_up.wait(_MAX_PAUSE):
                for key, stale in self._invited.items():
                    retried = store.check([key])
                    if self.given_up.is_set():  # From now on, a card is for the next round.
                        return
                    if retried:
                        card = self._invited[key] = self._take_card(key)
                        store.set(card.reply_key, self._invitation)
                        store.delete_key(stale.reply_key)

    def _invite(self) -> _Invitation:
        store, round_ = self._store, self._new_key()
        store.set(self._round_key, round_)
        keys = {rank: f"{round_}/{rank}" for rank in range(1, self._spec.world_size)}
        while not store.check(list(keys.values())):
            self._pause(lambda: [rank for rank, key in keys.items() if not store.check([key])])
        self._invited = {key: self._take_card(key) for key in keys.values()}
        cards = self._invited.values()
        # A token that the user gave is never shown to the store.
        token = None if self._spec.token else secrets.token_hex(32)
        invitation = _Invitation(str(self._reserve([self._card(), *cards])), token)
        self._invitation = msgspec.json.encode(invitation)
        for card in cards:
            store.set(card.reply_key, self._invitation)
        return invitation

    def _ask(self) -> _Invitation:
        store, card, left_at = self._store, self._card(), None
        while not store.check([card.reply_key]):
            if store.check([self._round_key]):
                key = f"{store.get(self._round_key).decode()}/{self._spec.rank}"
                if key != left_at:
                    if left_at:
                        store.delete_key(left_at)
                    store.set(left_at := key, msgspec.json.encode(card))
            self._pause(lambda: self._absent(left_at))
        return msgspec.json.decode(self._take(card.reply_key), type=_Invitation)

    def _absent(self, own_key: str | None) -> list[int]:
        """Whom an uninvited rank waits for. The round that it sees may be an old one."""
        if own_key is None:
            return [0]
        round_, others = own_key.rpartition("/")[0], range(1, self._spec.world_size)
        return [0, *(rank for rank in others if not self._store.check([f"{round_}/{rank}"]))]

    def _pause(self, absent: Callable[[], list[int]]) -> None:
        waited = time.monotonic() - self._began
        if waited >= self._spec.join_timeout and (ranks := absent()):
            raise RendezvousError(
                f"no word from {name_ranks(ranks)} within {self._spec.join_timeout:g} s. Every "
                "rank must join, all of them before init_process_group or all after it"
            )
        if self.given_up.wait(min(max(waited / 25, _MIN_PAUSE), _MAX_PAUSE)):
            raise RendezvousError("the join was given up")

    def _new_key(self) -> str:
        return f"{self._shared.prefix}/{secrets.token_hex(16)}"

    def _take(self, key: str) -> bytes:
        value: bytes = self._store.get(key)
        self._store.delete_key(key)
        return value

    def _take_card(self, key: str) -> _Card:
        return msgspec.json.decode(self._take(key), type=_Card)

    def _card(self) -> _Card:
        store = self._store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return _Card(
            self._new_key(),
            f"{network.host_identity().hex()} {_namespace('net')}",
            f"{os.geteuid()} {_namespace('mnt')} {socket_root()}",
            getattr(store, "host", "") or self._shared.host or socket.gethostname(),
        )

    def _reserve(self, cards: list[_Card]) -> Address:
        if len({(card.network, card.files) for card in cards}) == 1:
            return job_socket(self._new_key())
        together = len({card.network for card in cards}) == 1
        host = network.LOOPBACK if together else _outward([card.landmark for card in cards])
        # While it is bound, the kernel gives the port to nobody, yet the rendezvous can listen.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        holder = self.held.enter_context(socket.socket(family))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        return Address("tcp", host, holder.getsockname()[1])


def _namespace(kind: str) -> str:
    try:
        return os.readlink(f"/proc/self/ns/{kind}")
    except OSError:
        return ""


def _outward(landmarks: list[str]) -> str:
    """This host's address on the way to a host that the ranks know, or else its own landmark."""
    for landmark in dict.fromkeys(landmarks):
        with suppress(OSError):
            target = min(socket.getaddrinfo(landmark, None), key=lambda found: found[0])[4][0]
            if not network.is_loopback(ip := network.route_to(str(target))):
                return ip
    return landmarks[0]
