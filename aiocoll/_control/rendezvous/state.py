"""The rendezvous as a state machine: messages in, replies out, no I/O."""

from dataclasses import dataclass, field

from aiocoll._control import labels
from aiocoll._control.rendezvous.waitlist import Reply, Waitlist
from aiocoll._control.transport import messages as msg
from aiocoll._core.limits import MAX_NAME_BYTES


@dataclass
class _Forming:
    """One group, and the peers that have claimed its ranks so far."""

    size: int
    peers: dict[int, bytes] = field(default_factory=dict)
    timed_out: set[int] = field(default_factory=set)
    chosen: set[bytes] = field(default_factory=set)  # The labels that users gave.

    def absent(self) -> set[int]:
        return set(range(self.size)) - self.peers.keys()


class Rendezvous:
    """Collects claims until a group is whole, sends its roster, and forgets it.

    Forgetting is what makes generations: the next claim to the name starts a new group. Live
    groups register only to be listed.
    """

    def __init__(self) -> None:
        self._forming: dict[tuple[str, str], _Forming] = {}  # By job and name.
        self._claims: dict[bytes, msg.Claim] = {}
        self._live: dict[bytes, dict[str, msg.Register]] = {}  # By peer and id.
        self.waitlist = Waitlist()

    def receive(self, peer: bytes, message: msg.Message) -> list[Reply]:
        match message:
            case msg.Claim() if peer not in self._claims:
                return [self._claim(peer, message)]
            case msg.Withdraw(timed_out) if peer in self._claims:
                return self._withdraw(peer, timed_out)
            case msg.Register():
                first = peer not in self._live
                self._live.setdefault(peer, {})[message.roster.id] = message
                return [([peer], msg.Waiting([]))] if first else []
            case msg.Unregister(group_id):
                self._live.get(peer, {}).pop(group_id, None)
                return []
            case msg.StatusQuery():
                return [([peer], self._overview())]
        return self.waitlist.receive(peer, message)

    def disconnected(self, peer: bytes) -> list[Reply]:
        self._live.pop(peer, None)
        if claim := self._claims.pop(peer, None):
            group = self._forming[claim.job, claim.name]
            del group.peers[claim.rank]
            if claim.labelled:
                group.chosen.remove(claim.member.label)
            if not group.peers:
                del self._forming[claim.job, claim.name]
        return self.waitlist.disconnected(peer)

    def _overview(self) -> msg.Overview:
        forming = [(name, it.size, sorted(it.absent())) for (_, name), it in self._forming.items()]
        # A frozen hub is still listed beside the one that took over, which knows of more losses.
        live: dict[str, msg.Register] = {}
        for listed in self._live.values():
            for group_id, entry in listed.items():
                if group_id not in live or len(entry.gone) >= len(live[group_id].gone):
                    live[group_id] = entry
        return msg.Overview(forming, list(live.values()), self.waitlist.counts())

    def _claim(self, peer: bytes, claim: msg.Claim) -> Reply:
        if claim.rank >= claim.world_size:
            reason = f"rank {claim.rank} is out of range for a world size of {claim.world_size}"
            return [peer], msg.Refused(reason)
        if len(claim.name.encode()) > MAX_NAME_BYTES:
            return [peer], msg.Refused(f"a group's name may be at most {MAX_NAME_BYTES} bytes")
        group = self._forming.setdefault((claim.job, claim.name), _Forming(claim.world_size))
        if claim.world_size != group.size:
            # There is no telling which side is right, so neither is left to wait.
            return [*self._dissolve(claim), peer], msg.Refused(
                f"the ranks disagree on the world size: rank {min(group.peers)} says "
                f"{group.size} and rank {claim.rank} says {claim.world_size}. Give every rank the "
                "same one, and give separate jobs separate names or addresses"
            )
        if claim.rank in group.peers:
            return [peer], msg.Refused(
                f"rank {claim.rank} is claimed twice: another joiner already waits as that rank. "
                "Give each its own rank, and stop any process left from an earlier run"
            )
        if claim.labelled:
            if claim.member.label in group.chosen:
                return [peer], msg.Refused(labels.in_use(claim.member.label, "another rank"))
            group.chosen.add(claim.member.label)
        self._claims[peer], group.peers[claim.rank] = claim, peer
        if len(group.peers) < group.size:
            return [peer], msg.Waiting([])
        members = self._dissolve(claim)
        return list(members), msg.Roster.pack(msg.new_id(), list(members.values()))

    def _withdraw(self, peer: bytes, timed_out: bool) -> list[Reply]:
        claim = self._claims[peer]
        group = self._forming[claim.job, claim.name]
        # A rank that came and ran out of time is blamed only if there is no other.
        missing = sorted(group.absent() - group.timed_out or group.absent()) if timed_out else []
        self.disconnected(peer)
        replies: list[Reply] = [([peer], msg.Released(missing))]
        if timed_out:
            # The rendezvous may leave with this rank, before the others can ask who was missing.
            if group.peers and (not group.timed_out or claim.rank == 0):
                replies.append((list(group.peers.values()), msg.Waiting(missing)))
            group.timed_out.add(claim.rank)
        return replies

    def _dissolve(self, claim: msg.Claim) -> dict[bytes, msg.Member]:
        """Forget a group, and return its peers in the order of their ranks."""
        group = self._forming.pop((claim.job, claim.name))
        claims = {peer: self._claims.pop(peer) for _, peer in sorted(group.peers.items())}
        return dict(zip(claims, labels.settle(claims.values(), ()), strict=True))
