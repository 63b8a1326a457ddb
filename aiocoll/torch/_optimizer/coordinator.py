"""Keeps the ranks of a group in step, for all the optimizers that they have in it.

There is a round at the end of a backward pass, and one before a step. A rank that has got further
than others takes part in their rounds until they arrive. Optimizers share the rounds, because one
backward pass may reach different ones on different ranks.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Protocol, runtime_checkable

import torch

import aiocoll
from aiocoll.lowlevel import unscoped
from aiocoll.torch._optimizer.averaging import Averager
from aiocoll.torch._optimizer.backward import BackwardPass, in_backward
from aiocoll.torch._optimizer.broadcasts import broadcast_optimizer_state, broadcast_parameters
from aiocoll.torch._optimizer.rounds import BACKWARD, JOIN, Position, Round, give_up

_JOIN_KEY = "aiocoll.torch/join"


@runtime_checkable
class Stateful(Protocol):
    """An object whose state can be copied between ranks."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


class Coordinator:
    """One rank's part in the rounds of one group."""

    def __init__(self, group: aiocoll.Group) -> None:
        self._group_reference = weakref.ref(group)  # The table below must let go of both.
        self._averagers: weakref.WeakValueDictionary[str, Averager] = weakref.WeakValueDictionary()
        self._made: Counter[str | int | None] = Counter()
        self._numbers = itertools.count()
        self._pass: BackwardPass | None = None
        self._reached: list[Averager] = []
        self._missed: set[str] = set()
        self._last: int | None = None
        self._someone_waits = self._failed = False
        self.joins = 0
        """How many ``join()`` blocks this rank is in."""

    @property
    def group(self) -> aiocoll.Group:
        group = self._group_reference()
        assert group is not None  # Every averager holds it.
        return group

    def expects_absence(self) -> bool:
        """Whether some rank may have no gradients to give to the next round."""
        return self._someone_waits or self.joins > 0

    def add(self, averager: Averager, key: str | int | None) -> None:
        """Register an optimizer, under the name that it has on every rank."""
        name = f"{'' if key is None else repr(key)}#{self._made[key]}"
        self._made[key] += 1
        self._averagers[name] = averager
        averager.enter(self.group, name, self.reach, self.expects_absence)

    def remove(self, averager: Averager) -> None:
        del self._averagers[averager.key]

    def reach(self, averager: Averager) -> None:
        """Note that the running backward pass has given this optimizer a gradient."""
        if self._pass is None:
            self._pass = BackwardPass(self._finish_pass, self._fail_pass)
        self._pass.watch()
        if not averager.in_pass:
            self._reached.append(averager)
            averager.begin_pass()

    def drop_unfinished_pass(self) -> None:
        """One that raised between two of its inner calls shows no sign while its graph lives."""
        if self._pass is not None and not in_backward():
            self._pass.fail()

    def meet(self, stage: int, averager: Averager, loss: Any = None) -> Callable[[], list[Any]]:
        """Start a round, and return a function that waits for all ranks to reach ``stage``.

        That function returns the losses that the ranks have given.
        """
        self.drop_unfinished_pass()
        position = Position(stage, (averager.key,), loss is not None)
        first = self._start(position, loss)

        def wait() -> list[Any]:
            latest = first()
            try:
                while behind := [each for each in latest.positions if each.stage < stage]:
                    # Its gradients are now only a copy of the others', who may yet change theirs.
                    averager.absent |= any(averager.key in each.keys for each in behind)
                    latest = self._start(position, loss)()
            finally:
                averager.absent = False
            return latest.losses

        return wait

    def begin_join(self) -> None:
        self.joins += 1
        self._failed = False

    def finish_join(self, stateful: Sequence[Stateful]) -> None:
        """Take part in rounds until every rank has run out, and copy one that missed no step."""
        self.drop_unfinished_pass()
        group, waited = self.group, False
        while any(each.stage < JOIN for each in self._start(Position(JOIN, ()))().positions):
            waited = True
        if self._missed:
            self._last = group.allgather_object(waited, key=_JOIN_KEY).wait().index(False)
        missed, self._missed = [self._averagers[key] for key in sorted(self._missed)], set()
        if (root := self._last) is None:
            return
        if not self.joins:  # Blocks around this one have objects of their own to copy.
            self._last = None
        for averager in missed:
            weights = {str(index): p for index, p in enumerate(averager.layout.parameters)}
            broadcast_parameters(weights, root, group=group, key=_JOIN_KEY).wait()
            broadcast_optimizer_state(averager.optimizer, root, group=group, key=_JOIN_KEY).wait()
            averager.copy_averages(root, _JOIN_KEY)
        for each in stateful:
            state = each if isinstance(each, torch.nn.Module) else {"state": each.state_dict()}
            broadcast_parameters(state, root, group=group, key=_JOIN_KEY).wait()
            if isinstance(state, dict) and group.rank != root:
                each.load_state_dict(state["state"])

    def give_up(self) -> None:
        """Have the other ranks raise in their next round, unless they have in the last."""
        if not self._failed:
            self._failed = True
            with suppress(aiocoll.CollectiveError):  # A closed group tells them itself.
                give_up(self.group)

    def _end_pass(self) -> list[Averager]:
        reached, self._reached, self._pass = self._reached, [], None
        return [each for each in reached if each.in_pass and each.end_pass()]

    @unscoped()  # A rank that has no pass meets this round in its step, outside any pipeline.
    def _finish_pass(self) -> None:
        if due := self._end_pass():
            self._start(Position(BACKWARD, tuple(sorted(each.key for each in due))))()

    @unscoped()
    def _fail_pass(self) -> None:
        if due := self._end_pass():
            self._fail(due)
            self._failed = False
            self.give_up()

    def _start(self, position: Position, loss: Any = None) -> Callable[[], Round]:
        """Start a round. What it returns finishes it."""
        averagers = {key: self._averagers[key] for key in position.keys}
        try:
            started = Round(self.group, next(self._numbers), position, averagers)
        except BaseException:
            self._fail(averagers.values())
            raise

        def finish() -> Round:
            try:
                started.finish(loss, self._averagers)
            except BaseException:
                self._fail(averagers.values())
                raise
            stages = {each.stage for each in started.positions}
            self._failed, self._someone_waits = False, len(stages) > 1
            if JOIN in stages:
                self._missed.update(averagers)
            return started

        return finish

    def _fail(self, averagers: Iterable[Averager]) -> None:
        self._failed = True
        for averager in averagers:
            averager.fail()


_coordinators: weakref.WeakKeyDictionary[aiocoll.Group, Coordinator] = weakref.WeakKeyDictionary()


def coordinator_of(group: aiocoll.Group) -> Coordinator:
    if not isinstance(group, aiocoll.Group):
        raise TypeError(f"group must be an aiocoll.Group, not {type(group).__name__}")
    return _coordinators.setdefault(group, Coordinator(group))
