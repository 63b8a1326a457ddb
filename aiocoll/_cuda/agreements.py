"""The small calls through the log by which the ranks of a launch agree on its place and its end."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from aiocoll._core.call_keys import internal_key
from aiocoll._core.future import WATCH
from aiocoll._core.outcomes import Done, Gone, Lost, Outcome, Received
from aiocoll._cuda.launch_order import Launch
from aiocoll._log.endpoint import Log
from aiocoll.backend import DONE, Buffer, Call

CONFIRMATION: Final = internal_key(-2) + b" "
_PROPOSAL, _SWITCH = internal_key(-3) + b" ", internal_key(-4)


class Agreements:
    """For any thread, which must hold no lock: a callback may run at once.

    A rank that leaves without answering may have aborted its kernel, so that breaks the group.
    """

    def __init__(self, log: Log, break_group: Callable[[Sequence[int]], None]) -> None:
        self._native, self._rank = log.native, log.rank
        self._break_group = break_group

    def compare(self, launch: Launch, own: int, then: Callable[[list[int]], None]) -> None:
        """Give ``then`` the highest of the ranks' numbers, or for a message those of both ends."""
        key, peer = _PROPOSAL + b"%d" % launch.index, launch.peer
        if peer == self._rank:
            return then([own])
        numbers = np.array([own] if peer is None else [own, 0], "<i8")
        mine, theirs = [Buffer(numbers[:1], "int64")], [Buffer(numbers[1:], "int64")]
        if peer is None:
            calls = [Call("allreduce", mine, (), "max", key=key, encrypted=True)]
        else:
            calls = [
                Call("send", mine, (), "", peer, key, encrypted=True),
                Call("recv", (), theirs, "", peer, key, encrypted=True),
            ]
        self._run(calls, lambda: then(numbers.tolist()))

    def confirm(self, launch: Launch, then: Callable[[], None]) -> None:
        """This rank's kernel has ended. Call ``then`` when those of all the launch's ranks have.

        An abort lets kernels finish over garbage, but a rank that has aborted confirms nothing.
        """
        if launch.peer == self._rank:
            return then()
        kind = "barrier" if launch.peer is None else launch.parts[0].call.kind
        self._run([Call(kind, peer=launch.peer, key=CONFIRMATION + b"%d" % launch.index)], then)

    def switch(self, then: Callable[[int | None], None]) -> None:
        """Take a sequence number together, or None if a rank has gone."""

        def finish(outcome: Outcome = DONE, /) -> None:
            then(outcome.sequence if isinstance(outcome, Done) else None)

        self._submit(Call("barrier", key=_SWITCH, finish=finish, ordered=True))

    def _run(self, calls: list[Call], then: Callable[[], None]) -> None:
        countdown = itertools.count(len(calls) - 1, -1)

        def finish(outcome: Outcome = DONE, /) -> None:
            if isinstance(outcome, Gone | Lost):
                self._break_group(outcome.ranks)
            elif isinstance(outcome, Done | Received) and not next(countdown):
                then()

        for call in calls:
            call.finish = finish
            self._submit(call)

    def _submit(self, call: Call) -> None:
        outcome: Any = self._native.poll(self._native.submit(call, None), WATCH)
        if outcome is not None:
            call.finish(outcome)
