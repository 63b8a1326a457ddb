"""Agrees on an address through one of torch's stores.

Anyone may be able to read a store, so no secret goes into it. Ranks on one host need no token. For
others rank 0 makes one, and serves it, encrypted, to the public keys that they left in the store.

A store outlives joins and restarted workers, so nothing found in it is believed as it stands.
Rank 0 opens a round under a random name; each other rank leaves its peer info in that round, and is
invited under a random name of its own. Peer info may be that of a join that was given up, so rank 0
answers more for as long as it is joining. Keys are polled, because a store's blocking calls hold
its connection against every other thread, and cannot be cancelled.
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

from aiocoll._control import JoinSpec
from aiocoll._control.deadline import until, with_grace
from aiocoll._control.token_exchange import TokenClient, TokenServer
from aiocoll._control.transport import network
from aiocoll._control.transport.address import Address, parse_address
from aiocoll._core.errors import RendezvousError, name_ranks
from aiocoll._core.threads import run_alone
from aiocoll._launch.launchers.reserving import reserve_address, socket_scope
from aiocoll._launch.launchers.variables import text

_MIN_PAUSE, _MAX_PAUSE = 0.002, 0.25
_MIN_CONNECT_SECONDS, _MAX_CONNECT_SECONDS = 1.0, 300.0
_MIN_JOIN_SECONDS = 1.0


@dataclass(frozen=True)
class SharedStore:
    """How to reach a store that all ranks share, and where in it their keys go."""

    connect: Callable[[float], Any]  # It may block, for about that many seconds.
    prefix: str
    host: str  # One that every rank can reach, if the store does not name its own.
    advice: str = "Every rank must join, all of them before init_process_group or all after it"


class _PeerInfo(msgspec.Struct):
    """What a rank tells rank 0: where to answer, where it runs, and its public key."""

    reply_key: str
    network: str
    files: str
    landmark: str
    public_key: str


class _Invitation(msgspec.Struct):
    """Rank 0's answer: where to meet, and where to fetch the token."""

    address: str
    token_server: tuple[int, str] | None = None  # Its port and its public key.


@asynccontextmanager
async def introduced(spec: JoinSpec, shared: SharedStore) -> AsyncIterator[JoinSpec]:
    """Complete ``spec``. Its address is kept from other jobs until the block ends."""
    introduction = _Introduction(spec, shared)
    running = run_alone(introduction.run, "aiocoll-store")
    try:
        try:
            # A call to a store may block, so the thread cannot always keep to the deadline.
            async with until(with_grace(spec.deadline) + _MIN_JOIN_SECONDS):
                complete = await asyncio.wrap_future(running)
        except TimeoutError:
            raise RendezvousError(
                f"rank {spec.rank} could not join group {spec.name!r}: torch's store did not "
                f"answer within {spec.join_timeout:g} s"
            ) from None
        if spec.rank == 0:
            run_alone(introduction.answer_retries, "aiocoll-store")
        yield complete
    finally:
        introduction.given_up.set()
        running.add_done_callback(lambda _: introduction.held.close())


class _Introduction:
    """One rank's side of agreeing on an address. Its methods block."""

    def __init__(self, spec: JoinSpec, shared: SharedStore) -> None:
        self.given_up = threading.Event()
        self.held = ExitStack()
        self._spec = spec
        self._shared = shared
        self._round_key = f"{shared.prefix}/round/{spec.name.encode(errors='replace').hex()}"
        self._invited: dict[str, _PeerInfo] = {}  # By the key that each was left at.
        self._began = spec.began
        self._invitation = b""
        self._token_server: TokenServer | None = None

    def run(self) -> JoinSpec:
        spec = self._spec
        try:
            patience = min(max(spec.join_timeout, _MIN_CONNECT_SECONDS), _MAX_CONNECT_SECONDS)
            self._store = self._shared.connect(patience)
            self._client = TokenClient()
            address, token = self._invite() if spec.rank == 0 else self._ask()
        except (RuntimeError, OSError, ImportError, ValueError) as error:
            raise RendezvousError(
                f"rank {spec.rank} could not join group {spec.name!r} through torch's store: "
                f"{error}"
            ) from None
        return replace(spec, address=address, token=token)

    def answer_retries(self) -> None:
        """Invite a rank that tries again, and take back the invitation that it had left unread."""
        store = self._store
        with suppress(RuntimeError, OSError):  # The join needs the store no longer.
            while not self.given_up.wait(_MAX_PAUSE):
                for key, stale in self._invited.items():
                    retried = store.check([key])
                    if self.given_up.is_set():  # From now on, peer info is for the next round.
                        return
                    if retried:
                        info = self._invited[key] = self._take_info(key)
                        self._answer(info)
                        store.delete_key(stale.reply_key)

    def _invite(self) -> tuple[Address, str | None]:
        store, round_ = self._store, self._new_key()
        store.set(self._round_key, round_)
        keys = {rank: f"{round_}/{rank}" for rank in range(1, self._spec.world_size)}
        while not store.check(list(keys.values())):
            self._pause(lambda: [rank for rank, key in keys.items() if not store.check([key])])
        self._invited = {key: self._take_info(key) for key in keys.values()}
        infos = [self._own_info(), *self._invited.values()]
        together = self._on_one_host() or len({info.network for info in infos}) == 1
        if together:
            host = None if len({info.files for info in infos}) == 1 else network.LOOPBACK
        else:
            landmarks = [info.landmark for info in infos]
            # A file names no host, and this one's own name may lead only to loopback.
            own = network.outward_ips()[:1] if landmarks[0] == socket.gethostname() else []
            host = _outward([*landmarks, *own])
        invitation = _Invitation(self.held.enter_context(reserve_address(host)))
        address, token = parse_address(invitation.address), self._spec.token
        if not together and not token:
            server = self._token_server = TokenServer(address.host)
            self.held.callback(server.close)
            invitation.token_server, token = (server.port, server.key), server.token
        self._invitation = msgspec.json.encode(invitation)
        for info in self._invited.values():
            self._answer(info)
        return address, token

    def _answer(self, info: _PeerInfo) -> None:
        if self._token_server:
            self._token_server.admitted.add(info.public_key)
        self._store.set(info.reply_key, self._invitation)

    def _ask(self) -> tuple[Address, str | None]:
        store, info, left_at = self._store, self._own_info(), None
        while not store.check([info.reply_key]):
            if store.check([self._round_key]):
                key = f"{store.get(self._round_key).decode()}/{self._spec.rank}"
                if key != left_at:
                    if left_at:
                        store.delete_key(left_at)
                    store.set(left_at := key, msgspec.json.encode(info))
            self._pause(lambda: self._absent(left_at))
        invitation = msgspec.json.decode(self._take(info.reply_key), type=_Invitation)
        address = parse_address(invitation.address)
        if self._spec.token or not invitation.token_server or self._on_one_host():
            return address, self._spec.token
        port, key = invitation.token_server
        server = replace(address, port=port)
        deadline = max(self._began + self._spec.join_timeout, time.monotonic() + _MIN_JOIN_SECONDS)

        def waiting() -> None:
            if self.given_up.is_set() or time.monotonic() >= deadline:
                raise RendezvousError(
                    f"rank 0 did not send the token from {server} within "
                    f"{self._spec.join_timeout:g} s. Check that it is still joining, and that the "
                    "hosts can reach each other on any port"
                )

        return address, self._client.fetch(server, key, waiting)

    def _on_one_host(self) -> bool:
        """Whether the store is that of a torchrun on one host. No forged info can change this."""
        store, local = self._base_store(), text(os.environ, "LOCAL_WORLD_SIZE")
        return (
            not self._spec.token
            and "TORCHELASTIC_RUN_ID" in os.environ
            and local.isdecimal()
            and local == text(os.environ, "WORLD_SIZE")
            and self._spec.world_size <= int(local)
            and getattr(store, "host", None) == text(os.environ, "MASTER_ADDR")
            and str(store.port) == text(os.environ, "MASTER_PORT")
        )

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
                f"no word from {name_ranks(ranks)} within {self._spec.join_timeout:g} s. "
                f"{self._shared.advice}"
            )
        if self.given_up.wait(min(max(waited / 25, _MIN_PAUSE), _MAX_PAUSE)):
            raise RendezvousError("the join was given up")

    def _new_key(self) -> str:
        return f"{self._shared.prefix}/{secrets.token_hex(16)}"

    def _take(self, key: str) -> bytes:
        value: bytes = self._store.get(key)
        self._store.delete_key(key)
        return value

    def _take_info(self, key: str) -> _PeerInfo:
        return msgspec.json.decode(self._take(key), type=_PeerInfo)

    def _base_store(self) -> Any:
        store = self._store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return store

    def _own_info(self) -> _PeerInfo:
        return _PeerInfo(
            self._new_key(),
            network.host_identity().hex(),
            socket_scope(),
            getattr(self._base_store(), "host", "") or self._shared.host or socket.gethostname(),
            self._client.key,
        )


def _outward(landmarks: list[str]) -> str:
    """This host's address on the way to a host that the ranks know, or else its own landmark."""
    for landmark in dict.fromkeys(landmarks):
        with suppress(OSError):
            target = min(socket.getaddrinfo(landmark, None), key=lambda found: found[0])[4][0]
            if not network.is_loopback(ip := network.route_to(str(target))):
                return ip
    return landmarks[0]
