"""Questions between two ranks about retiring, which a hub cannot be relied on to pass."""

import asyncio
import itertools
from collections.abc import Collection, Sequence

from aiocoll._control.membership.links import Links
from aiocoll._control.transport import messages as msg

# Each question takes a connection, and one answer is enough.
_MOST_ASKED = 16


class Retirement:
    """Keeps ranks that cannot be going on by themselves from counting against the majority."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._state = links.state
        self._is_asking = False

    async def announce(self, hosts: Sequence[bytes], patience: float) -> None:
        """If this rank's goodbye met no hub that stays, tell the lowest rank that does.

        Those of this host need no word: to them, a call that is refused is proof.
        """
        state = self._state
        if not state.retired_unheard:
            return
        news = msg.encode(msg.Retired(sorted({state.rank, *state.retired})))
        others = (r for r, host in enumerate(hosts) if host != hosts[state.rank])
        for rank in itertools.islice((r for r in others if r not in state.gone), _MOST_ASKED):
            if await self._links.ask(rank, news, patience):
                return

    async def request(self, ranks: Collection[int], patience: float) -> None:
        """Ask ranks that are about to be excluded to retire. One that is frozen does not."""
        asked = sorted(set(ranks) - self._state.gone.keys())[:_MOST_ASKED]
        question = msg.encode(msg.Retire(self._state.rank))
        self._is_asking = True
        try:
            answers = await asyncio.gather(*(self._links.ask(r, question, patience) for r in asked))
        finally:
            self._is_asking = False
        self._state.retired.update(itertools.compress(asked, answers))

    def answer(self, question: msg.Retire | msg.Retired, has_successor: bool) -> bool:
        state = self._state
        if isinstance(question, msg.Retired):
            state.note_retired(question.ranks)
            return not state.leaving
        # Two ranks that ask each other would otherwise both retire.
        if has_successor or self._is_asking or question.asker in state.gone:
            return False
        if not state.leaving:
            state.drop_out(retires=True)
        return True
