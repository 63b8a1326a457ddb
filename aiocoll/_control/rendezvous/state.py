"""The rendezvous as a state machine: messages in, replies out, no I/O."""

from dataclasses import dataclass, field

from aiocoll._control import labels
from aiocoll._control.rendezvous.waitlist import Reply, Waitlist
from aiocoll._control.transport import messages as msg
from aiocoll._core.limits import MAX_NAME_BYTES

RANK_TAKEN = (
    "rank {} is claimed twice: another joiner already waits as that rank. "
    "Give each its own rank, and stop any process left from an earlier run"
)


@dataclass
class _Forming:
    """One group, and the peers that have claimed its ranks so far."""

    size: int
    numbered: dict[int, bytes] = field(default_factory=dict)
    unnumbered: dict[bytes, None] = field(default_factory=dict)  # In order of arrival.
    timed_out: set[int] = field(default_factory=set)
    chosen: set[bytes] = field(default_factory=set)  # The labels that users gave.

    def __len__(self) -> int:
        return len(self.numbered) + len(self.unnumbered)

    def peers(self) -> dict[int, bytes]:
        """Those that named no rank get the lowest that are free."""
        free = (rank for rank in range(self.size) if rank not in self.numbered)
        return self.numbered | dict(zip(free, self.unnumbered, strict=False))

    def absent(self) -> set[int]:
        return set(range(self.size)) - self.peers().keys()


class Rendezvous:
    """Collects claims until a group is whole, sends its roster, and forgets it.

    Forgetting is what makes generations: the next claim to the name starts a new group. Live
    groups register to be listed, and so that a claim with no rank can be told that they are full.
    """

    def __init__(self, host: bytes = b"") -> None:
        self._site = msg.Site(host, msg.new_id())
        self._forming: dict[tuple[str, str], _Forming] = {}  # By job and name.
        self._claims: dict[bytes, msg.Claim] = {}
        self._live: dict[bytes, dict[str, msg.Register]] = {}  # By peer and id.
        self.waitlist = Waitlist(self._drop_claim, self._site)

    def receive(self, peer: bytes, message: msg.Message) -> list[Reply]:
        match message:
            case msg.Claim() if peer not in self._claims:
                return self._claim(peer, message)
            case msg.Withdraw(timed_out) if peer in self._claims:
                return self._withdraw(peer, timed_out)
            case msg.Register():
                replies: list[Reply] = [] if peer in self._live else [([peer], msg.Waiting([]))]
                self._live.setdefault(peer, {})[message.roster.id] = message
                return replies + self._turn_away(message.name)
            case msg.Unregister(group_id):
                self._live.get(peer, {}).pop(group_id, None)
                return []
            case msg.StatusQuery():
                return [([peer], self._overview())]
        return self.waitlist.receive(peer, message)

    def disconnected(self, peer: bytes) -> list[Reply]:
        self._live.pop(peer, None)
        self._drop_claim(peer)
        return self.waitlist.disconnected(peer)

    def _drop_claim(self, peer: bytes) -> None:
        if claim := self._claims.pop(peer, None):
            group = self._forming[claim.job, claim.name]
            if claim.rank is None:
                del group.unnumbered[peer]
            else:
                del group.numbered[claim.rank]
            if claim.labelled:
                group.chosen.remove(claim.member.label)
            if not group:
                del self._forming[claim.job, claim.name]

    def _listed(self) -> list[msg.Register]:
        # A frozen hub is still listed beside the one that took over, which knows of more losses.
        live: dict[str, msg.Register] = {}
        for listed in self._live.values():
            for group_id, entry in listed.items():
                if group_id not in live or len(entry.gone) >= len(live[group_id].gone):
                    live[group_id] = entry
        return list(live.values())

    def _live_ranks(self, name: str) -> int:
        named = (each for each in self._listed() if each.name == name)
        return max((len(each.roster.ports) - len(each.gone) for each in named), default=0)

    def _overview(self) -> msg.Overview:
        forming = [(name, it.size, sorted(it.absent())) for (_, name), it in self._forming.items()]
        return msg.Overview(forming, self._listed(), self.waitlist.counts(without=self._claims))

    def _claim(self, peer: bytes, claim: msg.Claim) -> list[Reply]:
        if claim.rank is not None and claim.rank >= claim.world_size:
            reason = f"rank {claim.rank} is out of range for a world size of {claim.world_size}"
            return [([peer], msg.Refused(reason))]
        if len(claim.name.encode()) > MAX_NAME_BYTES:
            return [([peer], msg.Refused(f"a group's name may be at most {MAX_NAME_BYTES} bytes"))]
        if claim.rank is None and (live := self._live_ranks(claim.name)) >= claim.world_size:
            return [([peer], msg.Full(live))]
        group = self._forming.setdefault((claim.job, claim.name), _Forming(claim.world_size))
        if claim.world_size != group.size:
            # There is no telling which side is right, so neither is left to wait.
            other = "another" if claim.rank is None else f"rank {claim.rank}"
            refusal = msg.Refused(
                f"the ranks disagree on the world size: rank {min(group.peers())} says "
                f"{group.size} and {other} says {claim.world_size}. Give every rank the "
                "same one, and give separate jobs separate names or addresses"
            )
            peers = list(group.peers().values())
            return [([*peers, peer], refusal), *self._release(peers)]
        if claim.rank in group.numbered:
            return [([peer], msg.Refused(RANK_TAKEN.format(claim.rank)))]
        if claim.labelled:
            if claim.member.label in group.chosen:
                return [([peer], msg.Refused(labels.in_use(claim.member.label, "another rank")))]
            group.chosen.add(claim.member.label)
        self._claims[peer] = claim
        if claim.rank is None:
            group.unnumbered[peer] = None
        else:
            group.numbered[claim.rank] = peer
        if len(group) == group.size:
            return self._form(claim.name, [each for _, each in sorted(group.peers().items())])
        if claim.rank is None:  # A worker that was restarted runs the same code as at first.
            application = msg.Apply(claim.name, claim.member, 0, claim.labelled)
            return self.waitlist.receive(peer, application)
        return [([peer], msg.Waiting([]))]

    def _form(self, name: str, peers: list[bytes]) -> list[Reply]:
        claims = [self._claims[peer] for peer in peers]
        roster = msg.Roster.pack(msg.new_id(), labels.make_unique(claims, ()))
        roster.site = self._site
        if claims[0].rank is None:
            # The next claim may come before the group has registered. Rank 0 keeps this call open.
            self._live[peers[0]] = {roster.id: msg.Register(name, roster.without_offers(), {})}
        return [(peers, roster), *self._release(peers)]

    def _turn_away(self, name: str) -> list[Reply]:
        """End the claims with no rank for which a running group has left no place."""
        replies: list[Reply] = []
        for (_, its_name), group in list(self._forming.items()):
            peers = list(group.unnumbered) if its_name == name else []
            if peers and (live := self._live_ranks(name)) >= group.size:
                replies += [(peers, msg.Full(live)), *self._release(peers)]
        return replies

    def _release(self, peers: list[bytes]) -> list[Reply]:
        """Forget these peers' claims. All at once, so that no group reserves one meanwhile."""
        for peer in peers:
            self._drop_claim(peer)
        return self.waitlist.remove(peers)

    def _withdraw(self, peer: bytes, timed_out: bool) -> list[Reply]:
        claim = self._claims[peer]
        group = self._forming[claim.job, claim.name]
        # A rank that came and ran out of time is blamed only if there is no other.
        missing = sorted(group.absent() - group.timed_out or group.absent()) if timed_out else []
        replies: list[Reply] = [([peer], msg.Released(missing)), *self.disconnected(peer)]
        if timed_out:
            # The rendezvous may leave with this rank, before the others can ask who was missing.
            if group and (not group.timed_out or not claim.rank):
                replies.append((list(group.peers().values()), msg.Waiting(missing)))
            if claim.rank is not None:
                group.timed_out.add(claim.rank)
        return replies
