"""Several ranks of a group in one process, which join and close together."""

import asyncio
import secrets
import shutil
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aiocoll._api.group import Group
from aiocoll._api.joining import join
from aiocoll._api.pending_join import Join
from aiocoll._core.folders import make_socket_folder
from aiocoll._core.future import Future, all_settled


class LocalRanks(Sequence[Group]):
    """The base class of the sequences of ranks that one process holds."""

    def close(self, timeout: float = 10) -> Future[None]:
        """Close all of these ranks, as `Group.close` does.

        Args:
            timeout: Seconds that their operations get to finish.
        """
        return all_settled([group.close(timeout) for group in self])

    def abort(self) -> None:
        """Close all of these ranks at once, as `Group.abort` does."""
        for group in self:
            group.abort()


class LocalJoins:
    """The joins of several ranks, of which all succeed or none does.

    There is one for each of ``own``, which adds one rank's options to the ``shared`` ones.
    With ``private``, they default to an address and a token that no other process knows.
    """

    def __init__(
        self,
        name: str,
        own: Iterable[Mapping[str, Any]],
        shared: Mapping[str, Any],
        *,
        private: bool,
    ) -> None:
        self._folder = make_socket_folder() if private else None
        if private:
            address = f"ipc://{self._folder}/rendezvous"
            shared = {"address": address, "token": secrets.token_hex(16), **shared}
        self._joins: list[Join[Group]] = []
        try:
            for options in own:
                self._joins.append(join(name, **options, **shared))
        except BaseException:
            self._give_up()
            raise

    async def formed(self) -> list[Group]:
        """On the reactor. The groups come in the order of ``own``."""
        try:
            groups = await asyncio.gather(*(asyncio.ensure_future(j._outcome) for j in self._joins))
        except BaseException:
            await self._give_up()
            raise
        all_settled([group._runtime.ended for group in groups]).add_done_callback(self._tidy)
        return groups

    def _give_up(self) -> Future[None]:
        unwound = all_settled([each._give_up() for each in self._joins])
        unwound.add_done_callback(self._tidy)
        return unwound

    def _tidy(self, _: object) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
