"""The rendezvous as a state machine: messages in, replies out, no I/O."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from aiocoll._control.rendezvous.waitlist import Reply, Waitlist
from aiocoll._control.transport.messages import (
    Claim,
    Column,
    Message,
    Overview,
    Refused,
    Register,
    Released,
    Roster,
    StatusQuery,
    Waiting,
    Withdraw,
)
from aiocoll._core.limits import MAX_NAME_BYTES


@dataclass
class _Forming:
    """The claims to one group so far."""

    size: int
    claims: dict[int, Claim] = field(default_factory=dict)
    peers: dict[int, bytes] = field(default_factory=dict)
    timed_out: set[int] = field(default_factory=set)

    def missing(self) -> list[int]:
        """The ranks to blame: one that came and ran out of time only if there is no other."""
        absent = set(range(self.size)) - self.claims.keys()
        return sorted(absent - self.timed_out or absent)


class Rendezvous:
    """Collects claims until a group is whole, sends its roster, and forgets it.

    Forgetting is what makes generations: the next claim to the name starts a new group. Live
    groups register only to be listed, and ``clock`` only orders those that wait to join one.
    """

    def __init__(
        self, new_id: Callable[[], str], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._new_id = new_id
        self._forming: dict[tuple[str, str], _Forming] = {}  # By job and name.
        self._claims: dict[bytes, Claim] = {}
        self._live: dict[bytes, Register] = {}
        self.waitlist = Waitlist(clock)

    def receive(self, peer: bytes, message: Message) -> list[Reply]:
        if isinstance(message, Claim) and peer not in self._claims:
            return self._claim(peer, message)
        if isinstance(message, Withdraw) and peer in self._claims:
            return self._withdraw(peer, message.timed_out)
        if isinstance(message, Register):
            self._live[peer] = message
            return [([peer], Waiting([]))]
        if isinstance(message, StatusQuery):
            return [([peer], self._overview())]
        return self.waitlist.receive(peer, message)

    def disconnected(self, peer: bytes) -> list[Reply]:
        self._live.pop(peer, None)
        claim = self._claims.pop(peer, None)
        if claim is not None:
            group = self._forming[claim.job, claim.name]
            del group.claims[claim.rank], group.peers[claim.rank]
            if not group.claims:
                del self._forming[claim.job, claim.name]
        return self.waitlist.disconnected(peer)

    def _overview(self) -> Overview:
        forming = [
            (name, group.size, sorted(set(range(group.size)) - group.claims.keys()))
            for (_, name), group in self._forming.items()
        ]
        # A frozen hub is still listed beside the one that took over, which came later.
        live = {each.id: each for each in self._live.values()}
        return Overview(forming, list(live.values()), self.waitlist.counts())

    def _claim(self, peer: bytes, claim: Claim) -> list[Reply]:
        if claim.rank >= claim.world_size:
            reason = f"rank {claim.rank} is out of range for a world size of {claim.world_size}"
            return [([peer], Refused(reason))]
        if len(claim.name.encode()) > MAX_NAME_BYTES:
            return [([peer], Refused(f"a group's name may be at most {MAX_NAME_BYTES} bytes"))]
        group = self._forming.setdefault((claim.job, claim.name), _Forming(claim.world_size))
        if claim.world_size != group.size:
            # There is no telling which side is right, so neither is left to wait.
            reason = (
                f"the ranks disagree on the world size: rank {min(group.claims)} says "
                f"{group.size} and rank {claim.rank} says {claim.world_size}. Give every rank the "
                "same one, and give separate jobs separate names or addresses"
            )
            return [([*self._dissolve(claim), peer], Refused(reason))]
        if claim.rank in group.claims:
            reason = (
                f"rank {claim.rank} is claimed twice: another joiner already waits as that rank. "
                "Give each its own rank, and stop any process left from an earlier run"
            )
            return [([peer], Refused(reason))]
        self._claims[peer] = group.claims[claim.rank] = claim
        group.peers[claim.rank] = peer
        if len(group.claims) < group.size:
            return [([peer], Waiting([]))]
        claims = [group.claims[rank] for rank in range(group.size)]
        roster = Roster(
            self._new_id(),
            Column.pack(each.ip for each in claims),
            tuple(each.port for each in claims),
            Column.pack(each.host for each in claims),
            Column.pack(each.offer for each in claims),
            Column.pack(each.secret for each in claims),
        )
        return [(self._dissolve(claim), roster)]

    def _withdraw(self, peer: bytes, timed_out: bool) -> list[Reply]:
        claim = self._claims[peer]
        group = self._forming[claim.job, claim.name]
        missing = group.missing() if timed_out else []
        self.disconnected(peer)
        replies: list[Reply] = [([peer], Released(missing))]
        if timed_out:
            # The rendezvous may leave with this rank, before the others can ask who was missing.
            if group.peers and (not group.timed_out or claim.rank == 0):
                replies.append((list(group.peers.values()), Waiting(missing)))
            group.timed_out.add(claim.rank)
        return replies

    def _dissolve(self, claim: Claim) -> list[bytes]:
        group = self._forming.pop((claim.job, claim.name))
        peers = [group.peers[rank] for rank in sorted(group.peers)]
        for peer in peers:
            del self._claims[peer]
        return peers
