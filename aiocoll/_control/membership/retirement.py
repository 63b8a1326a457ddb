"""Questions between two ranks about retiring, which a hub cannot be relied on to pass."""

import asyncio
import itertools
from collections.abc import Collection, Sequence

from aiocoll._control.membership.links import Links
from aiocoll._control.transport import messages as msg

# Each question takes a connection, and one answer is enough.
_MOST_ASKED = 16
_POLL_SECONDS = 0.02
_IS_PASSING_ON = msg.encode(msg.IsPassingOn())

Question = msg.Retire | msg.Retired | msg.IsPassingOn


class Retirement:
    """Keeps ranks that cannot be going on by themselves from counting against the majority."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._state = links.state
        self._is_asking = self._speaks_for_others = False

    async def announce(self, hosts: Sequence[bytes], patience: float) -> None:
        """If this rank's goodbye met no hub that stays, tell the lowest rank that does.

        Those of this host need no word: to them, a call that is refused is proof.
        """
        state, asked = self._state, 0
        for rank in range(len(hosts)):
            if not state.retired_unheard or asked == _MOST_ASKED:
                break
            is_near = hosts[rank] == hosts[state.rank] and not self._speaks_for_others
            if is_near or rank == state.rank or rank in state.gone or rank in state.retired:
                continue
            asked += 1
            while state.retired_unheard:  # Again if it has taken on more in the meantime.
                known = len(state.retired)
                news = msg.encode(msg.Retired(state.rank, sorted(state.retired)))
                if not await self._links.ask(rank, news, patience):
                    break
                # Stay until it is passed on, or a survivor could decide without it.
                while rank < state.rank and await self._links.ask(rank, _IS_PASSING_ON, patience):
                    await asyncio.sleep(_POLL_SECONDS)
                state.retired_unheard = len(state.retired) > known
        state.retired_unheard = False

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

    def answer(self, question: Question, has_successor: bool) -> bool:
        state = self._state
        if isinstance(question, msg.IsPassingOn):
            return state.retired_unheard
        if isinstance(question, msg.Retired):
            state.note_retired([question.sender, *question.others])
            # When all close, the lowest passes on the news of the rest, or each would call each.
            passes_on = state.retired_unheard and state.rank < question.sender
            self._speaks_for_others |= passes_on
            return passes_on or not state.leaving
        # Two ranks that ask each other would otherwise both retire.
        if has_successor or self._is_asking or question.asker in state.gone:
            return False
        if not state.leaving:
            state.drop_out(retires=True)
        return True
