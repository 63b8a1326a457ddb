"""`Slots`: this rank's part of a service's limit on running calls."""

from collections import OrderedDict, deque

import anyio

from aiocoll._api.services.mailbox import Kind, Mailbox


class Slots:
    """Each running call holds one of ``limit`` slots, which move to the ranks that make calls.

    A rank with none free asks the others, each of which answers once, when it can spare some. So
    a call needs no message for its slot, unless the load has shifted.
    """

    def __init__(self, limit: int, rank: int, size: int, mailbox: Mailbox) -> None:
        self._limit = limit
        self._share = limit // size
        self._owned = self._free = self._share + (rank < limit % size)
        self._mailbox = mailbox
        self._waiting: OrderedDict[anyio.Event, None] = OrderedDict()
        self._peers = set(range(size)) - {rank}
        self._unasked = set(self._peers)
        self._wanting: deque[int] = deque()

    @property
    def asked(self) -> set[int]:
        """The ranks that are yet to answer."""
        return self._peers - self._unasked

    def take_nowait(self) -> bool:
        taken = self._free > 0
        self._free -= taken
        return taken

    async def take(self) -> None:
        """Wait for a slot, when none is free."""
        granted = anyio.Event()
        self._waiting[granted] = None
        self._share_out()
        try:
            await granted.wait()
        except BaseException:
            if granted.is_set():
                self.release()
            else:
                del self._waiting[granted]
            raise

    def release(self) -> None:
        self._free += 1
        if self._wanting and self._waiting and self._owned > self._share:
            self._give(1)  # Or a busy rank would keep the others waiting for ever.
        if self._wanting or self._waiting:
            self._share_out()

    def wanted_by(self, rank: int) -> None:
        self._wanting.append(rank)
        self._share_out()

    def given_by(self, rank: int, count: int) -> None:
        self._unasked.add(rank)
        self._owned += count
        self._free += count
        self._share_out()

    def _share_out(self) -> None:
        while self._free and self._waiting:
            self._free -= 1
            self._waiting.popitem(last=False)[0].set()
        while self._free and self._wanting:
            self._give((self._free + 1) // 2)
        while self._waiting and self._unasked and self._owned < self._limit:
            self._mailbox.tell(Kind.WANT, to=self._unasked.pop())

    def _give(self, count: int) -> None:
        self._owned -= count
        self._free -= count
        self._mailbox.tell(Kind.GIVE, count, to=self._wanting.popleft())
