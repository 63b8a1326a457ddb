"""Keeps the ranks of a group in step, for all the optimizers that they have in it.

A round begins with a status exchange, and averages the gradients that are new on any rank. There is
one at the end of a backward pass, and one before a step. A rank that has got further than others
takes part in their rounds until they arrive. Optimizers share the rounds, because one backward pass
may reach different ones on different ranks.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import aiocoll
from aiocoll.torch._optimizer.averaging import Averager, Report
from aiocoll.torch._optimizer.backward import BackwardPass, in_backward
from aiocoll.torch._optimizer.manifests import require_alike
from aiocoll.torch._optimizer.status import StatusExchange, give_up, heading

# Where a rank can be. It waits for those that are at an earlier one.
BACKWARD, SYNCHRONIZE, STEP, JOIN = range(4)


class _Position(NamedTuple):
    """Where a rank is in its training loop."""

    stage: int
    keys: tuple[str, ...]
    """The optimizers that it is there for."""
    has_loss: bool = False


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
        self._someone_waits = False
        self._failed = False
        self.joins = 0
        """How many ``join()`` blocks this rank is in."""

    @property
    def group(self) -> aiocoll.Group:
        group = self._group_reference()
        assert group is not None  # Every averager holds it.
        return group

    @property
    def expects_absence(self) -> bool:
        """Whether some rank may have no gradients to give to the next round."""
        return self._someone_waits or self.joins > 0

    def add(self, averager: Averager, key: str | int | None) -> str:
        """Register an optimizer, and return the name that it has on every rank."""
        name = f"{'' if key is None else repr(key)}#{self._made[key]}"
        self._made[key] += 1
        self._averagers[name] = averager
        self.joins += averager.joins
        return name

    def remove(self, averager: Averager) -> None:
        del self._averagers[averager.key]
        self.joins -= averager.joins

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
        position = _Position(stage, (averager.key,), loss is not None)
        first = self._start(position, loss)

        def wait() -> list[Any]:
            positions, losses = first()
            try:
                while min(each.stage for each in positions) < stage:
                    # Its gradients are now only a copy of the others', who may yet change theirs.
                    averager.absent |= any(
                        each.stage < stage and averager.key in each.keys for each in positions
                    )
                    positions, losses = self._start(position, loss)()
            finally:
                averager.absent = False
            return [each for each in losses if each is not None]

        return wait

    def begin_join(self) -> None:
        self.joins += 1
        self._failed = False

    def wait_for_the_rest(self) -> tuple[int | None, list[Averager]]:
        """Take part in rounds until every rank has run out of batches.

        Return a rank that missed no step, or None if no rank did, and the optimizers concerned.
        """
        self.drop_unfinished_pass()
        waited = False
        while any(each.stage < JOIN for each in self._start(_Position(JOIN, ()))()[0]):
            waited = True
        if self._missed:
            waiters = self.group.allgather_object(waited, key="aiocoll.torch/join").wait()
            self._last = waiters.index(False)
        missed, self._missed = [self._averagers[key] for key in sorted(self._missed)], set()
        last = self._last
        if not self.joins:  # Blocks around this one have objects of their own to copy.
            self._last = None
        return last, missed

    def give_up(self) -> None:
        """Have the other ranks raise in their next round, unless they have in the last."""
        if not self._failed:
            self._failed = True
            with suppress(aiocoll.CollectiveError):  # A closed group tells them itself.
                give_up(self.group)

    def _end_pass(self) -> list[Averager]:
        reached, self._reached, self._pass = self._reached, [], None
        return [each for each in reached if each.in_pass and each.end_pass()]

    def _finish_pass(self) -> None:
        if due := self._end_pass():
            self._start(_Position(BACKWARD, tuple(sorted(each.key for each in due))))()

    def _fail_pass(self) -> None:
        if due := self._end_pass():
            for averager in due:
                averager.fail()
            self._failed = False
            self.give_up()

    def _start(
        self, position: _Position, loss: Any = None
    ) -> Callable[[], tuple[list[_Position], list[Any]]]:
        """Start a round. What it returns finishes it, and gives each rank's position and loss."""
        averagers = {key: self._averagers[key] for key in position.keys}
        try:
            reports = {key: each.report(position.stage == STEP) for key, each in averagers.items()}
            answer = (*position, *map(tuple, reports.values()))
            call = StatusExchange(self.group, next(self._numbers), answer)
        except BaseException:
            self._fail(averagers.values())
            raise

        def finish() -> tuple[list[_Position], list[Any]]:
            try:
                if call.all_equal() and not position.has_loss:
                    size = self.group.world_size
                    positions, losses = [position] * size, [None] * size
                    everyone = {key: [report] * size for key, report in reports.items()}
                else:
                    answers = call.gather((position, loss))
                    positions = [_Position(*place) for place, _ in answers]
                    losses = [each for _, each in answers]
                    everyone = self._gather_reports(call, positions, averagers, reports)
                    self._require_same_step(positions, everyone)
                self._average(call, averagers, everyone)
            except BaseException:
                self._fail(averagers.values())
                raise
            stages = {each.stage for each in positions}
            self._failed, self._someone_waits = False, len(stages) > 1
            if JOIN in stages:
                self._missed.update(everyone)
            return positions, losses

        return finish

    def _gather_reports(
        self,
        call: StatusExchange,
        positions: Sequence[_Position],
        averagers: dict[str, Averager],
        reports: dict[str, Report],
    ) -> dict[str, list[Report]]:
        """Add the optimizers that only other ranks have named to this rank's."""
        keys = sorted({key for each in positions for key in each.keys})
        joined = positions[self.group.rank].stage == JOIN
        for key in keys:
            if key not in averagers and (averager := self._averagers.get(key)) is not None:
                averagers[key], reports[key] = averager, averager.report(False, joined)
        gathered = call.gather(reports)
        made = [{f"optimizer {key}": "in use" for key in each} for each in gathered]
        require_alike(made, "DistributedOptimizer", self.group)
        return {key: [Report(*each[key]) for each in gathered] for key in keys}

    def _require_same_step(
        self, positions: Sequence[_Position], everyone: dict[str, list[Report]]
    ) -> None:
        stepping = {rank: each.keys[0] for rank, each in enumerate(positions) if each.stage == STEP}
        # One rank for each distinct position, to keep this linear in the size of the group.
        others = {there: other for other, there in enumerate(positions)}
        for (rank, key), (there, other) in itertools.product(stepping.items(), others.items()):
            had_its_pass = everyone[key][rank].averaged and not everyone[key][rank].absent
            cleared = there.stage == SYNCHRONIZE and not everyone[key][other].averaged
            if (there.stage == BACKWARD or cleared) and key in there.keys and had_its_pass:
                doing = "has run another backward pass"
                advice = (
                    "Skip a step on every rank or on none. If the ranks differ in their number of "
                    "backward passes, call synchronize() after the last one"
                )
            elif there.stage == STEP and key not in there.keys:
                doing = f"is stepping optimizer {there.keys[0]}"
                advice = "Step the same optimizers on every rank, in the same order"
            else:
                continue
            raise aiocoll.MismatchError(
                f"{heading(self.group)}: rank {rank} is stepping optimizer {key}, but rank {other} "
                f"{doing}. {advice}",
                {rank: f"is stepping optimizer {key}", other: doing},
            )

    def _require_same_use(self, reports: Sequence[Report]) -> None:
        """Raise if a rank has acted on its gradients before they were the same on all."""
        changed = [each.calls for each in reports if each.strict]
        ahead = max((each.calls for each in reports if not (each.strict or each.absent)), default=0)
        if len({each.scaling for each in reports} - {None}) > 1:
            cause = "the ranks' GradScalers differ in their scale, or in finding an overflow"
        elif changed and min(changed) < ahead:
            cause = "a method of the optimizer ran before another rank had changed its gradients"
        else:
            return
        raise aiocoll.MismatchError(
            f"{heading(self.group)}: {cause}. Where gradients may differ between ranks, call "
            "synchronize() before you unscale or use them"
        )

    def _average(
        self,
        call: StatusExchange,
        averagers: dict[str, Averager],
        everyone: dict[str, list[Report]],
    ) -> None:
        for key, reports in everyone.items():
            if problems := {r: each.problem for r, each in enumerate(reports) if each.problem}:
                rank = min(problems)
                raise aiocoll.WithdrawnError(
                    f"{heading(self.group)}: rank {rank} gave up this step: {problems[rank]}",
                    problems,
                )
            self._require_same_use(reports)
            if len({each.digest for each in reports}) > 1:
                manifests = call.gather(averagers[key].layout.manifest)
                require_alike(manifests, "DistributedOptimizer", self.group)
            # They differ after a round that failed on only some ranks.
            rounds = {each.round for each in reports}
            if len(rounds) > 1 and any(call.gather(averagers[key].restart(max(rounds) + 1))):
                raise aiocoll.MismatchError(
                    f"{heading(self.group)}: this backward pass met one that then failed on "
                    "another rank, so their gradients are mixed. Run it again"
                )
        for key, reports in everyone.items():
            averagers[key].start_the_rest(reports)
        for key in everyone:
            averagers[key].finish()

    def _fail(self, averagers: Iterable[Averager]) -> None:
        self._failed = True
        for averager in averagers:
            averager.fail()


_coordinators: weakref.WeakKeyDictionary[aiocoll.Group, Coordinator] = weakref.WeakKeyDictionary()


def coordinator_of(group: aiocoll.Group) -> Coordinator:
    if not isinstance(group, aiocoll.Group):
        raise TypeError(f"group must be an aiocoll.Group, not {type(group).__name__}")
    return _coordinators.setdefault(group, Coordinator(group))
