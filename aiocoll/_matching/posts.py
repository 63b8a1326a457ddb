"""Matches sends with receives, by peer and tag, first in, first out."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from typing import TypeAlias

from aiocoll._matching.protocol import Arrival, Cause, Disagree, Pair
from aiocoll._matching.rounds import Docket

# Posts by the stamp that they were queued with. A queue is never left empty.
_Queue: TypeAlias = OrderedDict[int, Arrival]
# Queues by the sender that they concern, which is None for receives from any rank.
_Side: TypeAlias = dict[int | None, _Queue]


def _place(post: Arrival) -> tuple[tuple[bool, int | None, bytes], int | None]:
    """Its side (whether it sends, the receiver, the tag), and its queue there."""
    call = post.call
    if call.role == "send":
        return (True, call.peer, call.key), post.rank
    return (False, post.rank, call.key), call.peer


class Posts:
    def __init__(self, docket: Docket, waiting: Iterable[Arrival]) -> None:
        self.sides: dict[tuple[bool, int | None, bytes], _Side] = {}
        self._docket = docket
        self._stamps = itertools.count()
        self._waiting: dict[tuple[int, int], tuple[int, Arrival]] = {}  # by rank and serial
        for post in waiting:
            self._add(post)

    def waiting(self) -> list[Arrival]:
        """Oldest first."""
        return [post for _, post in self._waiting.values()]

    def arrive(self, post: Arrival) -> None:
        if post.call.refused:
            post.cause = Cause("refused", post.rank, why=post.call.signature)
        if partner := self._partner(post):
            self._remove(partner)
            self._pair(*((post, partner) if post.call.role == "send" else (partner, post)))
        elif cause := self._hopeless(post):
            self._docket.fail(post, cause)
        else:
            self._add(post)

    def withdraw(self, rank: int, serial: int, reason: str) -> None:
        """A send keeps its place, so that no receive takes a later message for it.

        A receive leaves no trace: the message goes to the next one.
        """
        _, post = self._waiting.get((rank, serial), (0, None))
        if post is None or post.cause is not None:
            return
        if post.call.peer is None:
            missing = tuple(other for other in range(self._docket.size) if other != rank)
        else:
            missing = (post.call.peer,)
        post.cause = Cause(reason, rank, missing)
        self._docket.fail(post, post.cause)
        if post.call.role == "recv":
            self._remove(post)

    def leave(self, rank: int) -> None:
        for post in self.waiting():
            if post.rank == rank:
                if post.cause is None:
                    self._remove(post)
            elif cause := self._hopeless(post):
                self._remove(post)
                if post.cause is None:
                    self._docket.fail(post, cause)

    def _hopeless(self, post: Arrival) -> Cause | None:
        docket, peer = self._docket, post.call.peer
        if peer is not None:
            return Cause("gone", ranks=(peer,)) if peer in docket.departed else None
        return docket.gone() if 0 < len(docket.departed) == docket.size - 1 else None

    def _partner(self, post: Arrival) -> Arrival | None:
        (sending, receiver, tag), sender = _place(post)
        side = self.sides.get((not sending, receiver, tag))
        if side is None:
            return None
        senders = side if sender is None else (sender, None)
        heads = [next(iter(side[each].items())) for each in senders if each in side]
        return min(heads)[1] if heads else None

    def _pair(self, send: Arrival, receive: Arrival) -> None:
        docket = self._docket
        if cause := send.cause or receive.cause:
            for post in (send, receive):
                if post.cause is None:
                    docket.fail(post, cause)
        elif send.call.signature.startswith(receive.call.signature):
            verdict = Pair(docket.next_order(), send, receive)
            for rank in {send.rank, receive.rank}:
                docket.verdicts[rank].append(verdict)
        else:
            calls = (send.rank, send.call.signature), (receive.rank, receive.call.signature)
            for post in (send, receive):
                docket.verdicts[post.rank].append(Disagree(post.call.serial, calls))

    def _add(self, post: Arrival) -> None:
        side, sender = _place(post)
        stamp = next(self._stamps)
        self.sides.setdefault(side, {}).setdefault(sender, OrderedDict())[stamp] = post
        self._waiting[post.rank, post.call.serial] = stamp, post

    def _remove(self, post: Arrival) -> None:
        side, sender = _place(post)
        stamp, _ = self._waiting.pop((post.rank, post.call.serial))
        queues = self.sides[side]
        del queues[sender][stamp]
        if not queues[sender]:
            del queues[sender]
            if not queues:
                del self.sides[side]
