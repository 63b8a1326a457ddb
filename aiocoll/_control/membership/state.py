"""Who is in a formed group, as a state machine with no I/O and no clock.

The ranks form a star around the hub, the lowest rank that has not gone. Each of the others, the
spokes, keeps one link to it. The hub sees a spoke go and tells the rest; each spoke sees the hub go
for itself, and calls the next rank. No rank takes another's word that the hub has gone, so one that
was cut off cannot depose it. The exception is a rank that a user excludes, which all give up.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Protocol

from aiocoll._control.membership.exchange import AMONG_SURVIVORS, Contributor, Gatherer
from aiocoll._control.transport import messages as msg

# How many absent spokes a hub calls at a time; each call takes several descriptors.
_MAX_SEARCHES = 32


class Transport(Protocol):
    """The links of one rank. No method may call back into the state machine."""

    def dial(self, rank: int, briefly: bool) -> None:
        """Open a link to a rank. Its end goes to ``callee_down``."""

    def hang_up(self, rank: int) -> None:
        """Close the link that was dialled to a rank, if there is one."""

    def tell(self, rank: int, message: msg.Message) -> None:
        """Send on the link that this rank dialled."""

    def answer(self, ranks: Iterable[int], message: msg.Message) -> None:
        """Send on the links that those ranks dialled."""


class Membership:
    """One rank's view of who is in the group.

    ``emit`` takes ``name, *arguments``, and may not call back either: the methods of a group's
    listener, ``outcome`` for the end of an exchange, ``lacking`` for a poll, and ``abandoned`` for
    a grow. The driver calls ``announce`` after each batch of inputs, and ``look_for`` with the
    ``awaited`` ranks while they are slow to call.
    """

    def __init__(
        self, rank: int, size: int, transport: Transport, emit: Callable[..., None]
    ) -> None:
        self.rank = rank
        self.hub = 0
        self.gone: dict[int, bool] = {}  # Whether each closed cleanly.
        # Those known to have left with no successor, which cannot be going on without the rest.
        self.retired: set[int] = set()
        # Set by the driver: those whose processes ended while they still counted this rank in.
        self.died: set[int] = set()
        self.shares_host: Callable[[int], bool] = lambda rank: False  # Set by the driver.
        self.leaving = False
        self.retired_unheard = False  # Whether this rank has, and those that stay may not know.
        self.was_paused = False  # Set by the driver: it just stood still for a heartbeat timeout.
        # Set by the driver. Rather than lose one of the first, a hub drops out with the second.
        self.gives_way: tuple[Collection[int], Collection[int]] = (), ()
        self._emit = emit
        self._size = size
        self._transport = transport
        self._contributor = Contributor(rank)
        self._gatherer = Gatherer(size, self.retired)
        self._excluded: set[int] = set()
        # Whether ranks stay until they are called, so that one that refuses a call has died. Not so
        # after a hub's clean close, when waiting would make all close one after another.
        self._strict = True
        self._last_hub = 0
        # As a caller.
        self._dialled: set[int] = set()
        self._welcomed = False
        self._redialled = False
        # As a callee.
        self._callers: set[int] = set()
        self._met: set[int] = set()
        self._early: list[tuple[int, msg.Message | None]] = []  # For when it becomes the hub.
        # As the hub.
        self._spokes: set[int] = set()
        self._absent: set[int] = set()
        self._owed: dict[int, list[msg.Message]] = {}
        self._news: dict[int, bool] = {}
        # A hub that wakes from a freeze sees the same as if every spoke had died, so it calls back
        # those whose links have ended. They are asked, or queued until fewer calls are open.
        self._asked: set[int] = set()
        self._queued: set[int] = set()
        self._deserters: set[int] = set()  # They answered that they have given this rank up.
        # While leaving.
        self._bye = msg.Bye(True, [])
        self._unconfirmed: set[int] = set()
        self._attach()

    # Questions.

    @property
    def connected(self) -> bool:
        """Whether every link that this rank should have is up."""
        return self.leaving or (not self._absent if self.hub == self.rank else self._welcomed)

    @property
    def left(self) -> bool:
        """Whether this rank is leaving and everyone who must know does."""
        return self.leaving and not self._unconfirmed

    @property
    def spoke_count(self) -> int:
        return len(self._spokes)

    @property
    def has_bad_news(self) -> bool:
        """Whether ``announce`` would tell of a rank that was lost."""
        return not all(self._news.values())

    def awaited(self) -> list[int]:
        if self.connected:
            return []
        return sorted(self._absent) if self.hub == self.rank else [self.hub]

    def late_to_regroup(self) -> list[int]:
        keys = [key for key in self._gatherer.undecided() if key[0] == AMONG_SURVIVORS]
        return self._gatherer.lacking(min(keys), self.gone) if keys else []

    # Requests from this rank.

    def contribute(self, tag: str, data: bytes) -> msg.Key:
        part = self._contributor.start(tag, data)
        self.to_hub(part)
        return part.key

    def poll(self, tag: str) -> bool:
        """Ask whom this rank's oldest exchange with such a tag waits for, if it has one."""
        key = next((key for key in self._contributor.pending if key[0].startswith(tag)), None)
        if key is not None:
            self.to_hub(msg.Poll(key))
        return key is not None

    def evict(self, ranks: Iterable[int]) -> None:
        if not self.leaving:
            self._depart(dict.fromkeys(ranks, False))

    def exclude(self, ranks: Iterable[int]) -> None:
        """Have every rank give these up. None of them need answer, not even the hub."""
        fresh = set(ranks) - self.gone.keys()
        if self.leaving or not fresh:
            return
        self._excluded |= fresh
        if self.hub != self.rank:
            self._transport.tell(self.hub, msg.Exclude(sorted(fresh), sorted(self.retired)))
        self.evict(fresh)
        if self.rank in fresh and not self.leaving:
            self.drop_out()

    def note_retired(self, ranks: Iterable[int]) -> None:
        self.retired.update(rank for rank in ranks if rank != self.rank and rank < self._size)

    def to_hub(self, message: msg.Message) -> None:
        if self.hub == self.rank:
            self._from_spoke(self.rank, message)
        elif not self.leaving:
            self._transport.tell(self.hub, message)

    def send_from_hub(self, ranks: Iterable[int], data: bytes) -> None:
        if self.hub == self.rank and not self.leaving:
            self._to_spokes(ranks, msg.Data(data))

    def announce(self) -> None:
        """Tell the spokes who has gone; in batches, since ranks tend to leave together."""
        if self._news:
            news, self._news = self._news, {}
            self._transport.answer(sorted(self._spokes), self._left(news))

    def look_for(self, ranks: Iterable[int]) -> None:
        """Call spokes that have not called, to learn whether they are slow or gone."""
        for rank in ranks:
            if len(self._dialled) >= _MAX_SEARCHES:
                break
            if rank in self._absent and rank not in self._dialled and rank not in self._callers:
                self._dial(rank)

    def leave(self, clean: bool, retires: bool = False) -> None:
        if self.leaving:
            return
        suspects = self._deserters | self._queued | self._asked - self._callers
        self._depart(dict.fromkeys(suspects, False))
        self.announce()
        self.leaving = True
        parts = self._gatherer.parts_of({self.rank, *self.gone})
        others = sorted(self.retired - self.gone.keys())
        self._bye = msg.Bye(clean, parts, retires, others)
        told = {rank for rank in self._callers if rank > self.rank and rank not in self.gone}
        for rank in sorted(told):
            self._say_bye(rank)
        if self.hub in self._dialled:
            self._transport.tell(self.hub, msg.Bye(clean, [], retires, others))
            self._unconfirmed.add(self.hub)
        # If a spoke that calls too late takes this rank as closed, wait only to say more.
        assumed = clean and not self._strict
        late = (self._absent & self._owed.keys() if assumed else self._absent) - told
        self._unconfirmed |= late
        self.retired_unheard = retires and (
            self.hub != self.rank or not self._absent <= self._unconfirmed
        )
        self.look_for(sorted(late))

    # Input from links that other ranks dialled.

    def from_caller(self, rank: int, message: msg.Message) -> None:
        if isinstance(message, msg.Hello):
            self._greet(rank)
        elif isinstance(message, msg.Exclude):
            if rank in self._callers and rank not in self.gone:
                self.note_retired(message.retired)
                self.exclude(message.ranks)
        elif rank > self.rank and rank in self._callers:
            if isinstance(message, msg.Bye):
                # Now, since this rank may leave before it is the hub.
                self._note_bye(rank, message)
                self._transport.answer([rank], msg.Farewell())
                self._callers.discard(rank)
                self._unconfirmed.discard(rank)
            self._from_spoke(rank, message)

    def caller_down(self, rank: int) -> None:
        if rank in self._callers:
            self._callers.remove(rank)
            if rank > self.rank:
                self._unconfirmed.discard(rank)
                self._from_spoke(rank, None)

    # Input from links that this rank dialled.

    def from_callee(self, rank: int, message: msg.Message) -> None:
        if rank not in self._dialled:
            return
        if isinstance(message, msg.Stranger):
            self.callee_down(rank)
        elif self.leaving or rank in self.gone:
            if isinstance(message, msg.Farewell):  # A rank that is leaving says Bye before it.
                self.retired_unheard = False
            elif isinstance(message, msg.Bye):
                self._note_bye(rank, message)
            if isinstance(message, msg.Farewell | msg.Bye | msg.Evicted):
                self.callee_down(rank)
        elif rank in self._asked and self.was_paused:
            self.drop_out()  # The spoke lives, so it was this rank's silence that ended its link.
        elif rank in self._asked:
            self._conclude(rank, deserted=isinstance(message, msg.Evicted))
        elif isinstance(message, msg.Evicted):
            self._hang_up(rank)
            self.drop_out()
        elif rank == self.hub:
            self._from_hub(message)

    def callee_down(self, rank: int, silent: bool = False, tried: bool = True) -> None:
        """A dialled link ended: ``silent`` if that took a heartbeat timeout since the dial.

        If this rank has not even ``tried``, that says nothing about the one that it wanted.
        """
        if rank not in self._dialled:
            return
        self._hang_up(rank)
        if self.leaving or rank in self.gone:
            self._unconfirmed.discard(rank)
        elif rank in self._asked:
            self._conclude(rank, deserted=False)
        elif not tried:
            if rank == self.hub:
                self.drop_out()
        elif rank != self.hub or not self._welcomed:
            closed = not silent and not self._strict
            # From another host, a refusal may be a firewall's. In a pause, much may have happened.
            certain = self.shares_host(rank) and not self.was_paused
            retired = closed and certain and self._last_hub in self.retired
            self._depart({rank: closed}, [rank] if retired else [])
        elif not self._redialled:
            # A rank that wakes from a freeze sees the same as one whose hub died. Ask which it is.
            self._redialled = True
            self._dial(rank, briefly=True)
        else:
            self._depart({rank: False})

    # Transitions.

    def drop_out(self, retires: bool = False) -> None:
        self._asked, self._queued, self._deserters = set(), set(), set()
        self._emit("evicted")
        self.leave(clean=False, retires=retires)

    def _ask(self, rank: int) -> None:
        if rank not in self._asked | self._deserters:
            self._asked.add(rank)
            self._dial(rank, briefly=True)

    def _conclude(self, rank: int, deserted: bool) -> None:
        self._hang_up(rank)
        self._asked.discard(rank)
        linked = self._spokes & self._callers  # Those whose own links still seem to be up.
        if deserted:
            self._deserters.add(rank)
        elif rank in linked:
            self._depart(dict.fromkeys(self._deserters, False))
        # It steps down only when no spoke still follows it: one that was cut off cannot depose it.
        in_doubt = self._deserters and not self._asked and not self._queued
        if in_doubt and linked <= self._deserters:
            self.drop_out()
            return
        if not deserted and rank not in linked:
            self._depart({rank: False})
        if in_doubt:
            self._ask(min(linked - self._deserters))
        elif self._queued:
            self._ask(self._queued.pop())

    def _greet(self, rank: int) -> None:
        if self.was_paused and self.hub == self.rank and rank in self._met - self.gone.keys():
            # The spoke asks which of the two froze. It was this one, which must evict nobody.
            self._met.remove(rank)
            if not self.leaving:
                self.drop_out()
        if rank in self._met:
            self.caller_down(rank)  # It calls again only when its first link has broken.
            if rank in self._asked:
                self._conclude(rank, deserted=False)
        if rank in self._met or rank in self.gone:
            self._transport.answer([rank], msg.Evicted())
            return
        self._callers.add(rank)
        if rank > self.rank:
            self._met.add(rank)
            self._hang_up(rank)
        if rank > self.rank and self.leaving:
            self._say_bye(rank)
        else:
            self._transport.answer([rank], msg.Welcome())

    def _say_bye(self, rank: int) -> None:
        if rank not in self._spokes and self.hub == self.rank:
            self._catch_up(rank)
        self._transport.answer([rank], self._bye)
        self._unconfirmed.add(rank)  # It confirms by hanging up.

    def _note_bye(self, rank: int, bye: msg.Bye) -> None:
        self.note_retired([rank, *bye.retired] if bye.retires else bye.retired)

    def _catch_up(self, rank: int) -> None:
        if self.gone:
            self._transport.answer([rank], self._left(dict(self.gone)))
        for message in self._owed.pop(rank, ()):
            self._transport.answer([rank], message)

    def _left(self, gone: dict[int, bool]) -> msg.Left:
        return msg.Left(gone, [rank for rank in gone if rank in self.retired])

    def _from_spoke(self, rank: int, message: msg.Message | None) -> None:
        """Handle what a spoke sent to its hub; ``None`` is the end of its link."""
        if self.leaving or rank in self.gone:
            return
        if self.hub != self.rank:
            self._early.append((rank, message))
        elif isinstance(message, msg.Data):
            self._emit("from_rank", rank, message.data)
        elif isinstance(message, msg.Part):
            self._gatherer.add(message)
            self._decide([message.key])
        elif isinstance(message, msg.Attach):
            self._admit(rank, message)
        elif isinstance(message, msg.Bye):
            self._depart({rank: message.clean})
        elif isinstance(message, msg.Poll):
            self._to_spokes([rank], msg.Lacking(self._gatherer.lacking(message.key, self.gone)))
        elif isinstance(message, msg.Abandoned):
            self._emit("abandoned", message.timed_out)
        elif message is None and len(self._dialled) < _MAX_SEARCHES:
            self._ask(rank)
        elif message is None and self.was_paused and self._asked:
            self._queued.add(rank)  # Most likely it lives, and gave this rank up.
        elif message is None:
            self._depart({rank: False})

    def _admit(self, rank: int, attach: msg.Attach) -> None:
        if rank != self.rank:
            self._spokes.add(rank)
            self._catch_up(rank)
        self._gatherer.recover(attach.results)
        for part in attach.parts:
            self._gatherer.add(part)
        self._absent.discard(rank)
        self._depart(attach.gone, attach.retired)
        self._decide(self._gatherer.undecided())

    def _from_hub(self, message: msg.Message) -> None:
        if isinstance(message, msg.Data):
            self._emit("from_hub", message.data)
        elif isinstance(message, msg.Result | msg.Failure):
            if self._contributor.finish(message):
                self._emit("outcome", message)
        elif isinstance(message, msg.Lacking):
            self._emit("lacking", message.ranks)
        elif isinstance(message, msg.Welcome):
            self._welcomed = True
        elif isinstance(message, msg.Left):
            self._depart(message.gone, message.retired)
        elif isinstance(message, msg.Bye):
            for part in message.parts:
                self._gatherer.add(part, waiting=False)
            if self.hub == 0:
                self._contributor.results.clear()  # It sent each to everyone before this.
            self._note_bye(self.hub, message)
            self._depart({self.hub: message.clean})

    def _depart(self, ranks: Mapping[int, bool], retired: Iterable[int] = ()) -> None:
        self.note_retired(retired)
        fresh = {
            rank: clean
            for rank, clean in sorted(ranks.items())
            if rank not in self.gone and rank != self.rank and rank < self._size
        }
        if not fresh:
            return
        spared, neighbours = self.gives_way
        if not self.leaving and any(rank in spared and not fresh[rank] for rank in fresh):
            self.gives_way = (), ()
            self._depart(dict.fromkeys(neighbours, False))
            return self.drop_out()
        self.gone.update(fresh)
        for rank, clean in fresh.items():
            # Hanging up could lose the word to an excluded hub, which would then evict this rank.
            if rank != self.hub or rank not in self._excluded:
                self._hang_up(rank)
            for group in (self._spokes, self._absent, self._asked, self._queued, self._deserters):
                group.discard(rank)
            self._owed.pop(rank, None)
            if rank in self._callers:
                self._transport.answer([rank], msg.Evicted())
            if clean:
                self._emit("peer_closed", rank)
        if lost := [rank for rank, clean in fresh.items() if not clean]:
            self._emit("peers_lost", lost)
        if self.hub == self.rank:
            self._news.update(fresh)
            self._decide(self._gatherer.undecided())
        elif self.hub in self.gone:
            self._strict, self._last_hub = not self.gone[self.hub], self.hub
            while self.hub in self.gone:
                self.hub += 1
            self._emit("hub_changed", self.hub)
            self._attach()

    def _attach(self) -> None:
        self._welcomed = self._redialled = False
        if self.hub == self.rank:
            self._absent = set(range(self.rank, self._size)) - self.gone.keys()
        else:
            self._dial(self.hub)
        pending, results = self._contributor.pending.values(), self._contributor.results
        self.to_hub(msg.Attach(dict(self.gone), list(pending), list(results), sorted(self.retired)))
        if self.hub == self.rank:
            early, self._early = self._early, []
            for rank, message in early:
                self._from_spoke(rank, message)

    def _decide(self, keys: Iterable[msg.Key]) -> None:
        for key in keys:
            # A spoke that has yet to call may bring the result from the last hub.
            if decided := self._gatherer.decide(key, () if self._absent else self.gone):
                self._to_spokes(*decided)

    def _to_spokes(self, ranks: Iterable[int], message: msg.Message) -> None:
        self.announce()
        attached = []
        for rank in ranks:
            if rank in self._spokes:
                attached.append(rank)
            elif rank == self.rank:
                self._from_hub(message)
            elif rank in self._absent:
                self._owed.setdefault(rank, []).append(message)
        if attached:
            self._transport.answer(attached, message)

    def _dial(self, rank: int, briefly: bool = False) -> None:
        self._dialled.add(rank)
        self._transport.dial(rank, briefly)
        self._transport.tell(rank, msg.Hello(self.rank, rank))
        if self._excluded:  # The callee may still be waiting for one of them, as its hub.
            self._transport.tell(rank, msg.Exclude(sorted(self._excluded), sorted(self.retired)))

    def _hang_up(self, rank: int) -> None:
        if rank in self._dialled:
            self._dialled.remove(rank)
            self._transport.hang_up(rank)
