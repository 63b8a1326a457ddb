"""A round: ranks tell each other their status, and average the gradients that are new on any.

The status exchange is one small allreduce of each rank's hash, and only ranks that differ go on to
exchange details. It has no key, so that it meets whatever a rank that has left its loop calls next,
and both fail.
"""

import hashlib
import itertools
import marshal
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiocoll import Group, MismatchError, PeerLostError, WithdrawnError
from aiocoll.lowlevel import unlogged
from aiocoll.torch._optimizer.averaging import Averager, Report
from aiocoll.torch._optimizer.manifests import require_alike

# Where a rank can be. It waits for those that are at an earlier one.
BACKWARD, SYNCHRONIZE, STEP, JOIN = range(4)

# Dict keys are matched, so no call of the user's can pair with this one.
_NAME = "DistributedOptimizer (if the ranks have uneven batches, use optimizer.join())"
_UNEVEN = "If the ranks have different numbers of batches, train inside `with optimizer.join():`"


class Position(NamedTuple):
    """Where a rank is in its training loop."""

    stage: int
    keys: tuple[str, ...]
    """The optimizers that it is there for."""
    has_loss: bool = False


class Round:
    """One round, under way. ``number`` must grow with each one that this rank makes."""

    def __init__(
        self, group: Group, number: int, position: Position, averagers: dict[str, Averager]
    ) -> None:
        self.positions = [position] * group.world_size
        self.losses: list[Any] = []
        self._group, self._averagers = group, averagers
        self._reports = {key: one.report(position.stage == STEP) for key, one in averagers.items()}
        answer = (*position, *map(tuple, self._reports.values()))
        # Version 2 has no back-references, which would depend on how the value was built.
        digest = hashlib.blake2b(marshal.dumps(answer, 2), digest_size=7).digest()  # type: ignore[arg-type]
        code = int.from_bytes(digest)
        self._highest = np.array([code, -code, number, -1], np.int64)
        self._future = group.allreduce({_NAME: self._highest}, "max")
        self._gathers = itertools.count()

    def finish(self, loss: Any, known: Mapping[str, Averager]) -> None:
        """Learn each rank's position and loss, and average.

        The optimizers that only other ranks have named are added to ``averagers``, from ``known``.
        """
        group, position = self._group, self.positions[0]
        if self._all_equal() and not position.has_loss:
            return self._average({key: [r] * group.world_size for key, r in self._reports.items()})
        answers = self._gather((position, loss))
        self.positions = [Position(*place) for place, _ in answers]
        self.losses = [each for _, each in answers if each is not None]
        keys = sorted({key for each in self.positions for key in each.keys})
        for key in keys:
            if key not in self._averagers and (averager := known.get(key)) is not None:
                self._reports[key] = averager.report(False, position.stage == JOIN)
                self._averagers[key] = averager
        gathered = self._gather(self._reports)
        made = [{f"optimizer {key}": "in use" for key in each} for each in gathered]
        require_alike(made, "DistributedOptimizer", group)
        everyone = {key: [Report(*each[key]) for each in gathered] for key in keys}
        self._require_same_step(everyone)
        self._average(everyone)

    @property
    def _heading(self) -> str:
        return f"DistributedOptimizer in group {self._group.name!r}"

    def _all_equal(self) -> bool:
        """Wait for every rank, and tell whether all gave the same answer."""
        try:
            self._future.wait()
        except MismatchError as error:
            raise MismatchError(
                f"{self._heading}: this rank is still training, but another has gone on to "
                f"a different collective. {_UNEVEN}. If other tasks or threads make collectives "
                f"during training, give those a key\n{error}",
                error.calls,
            ) from None
        except PeerLostError as error:
            raise PeerLostError(
                f"{self._heading}: a rank is gone while this one is still training. "
                f"{_UNEVEN}\n{error}",
                error.ranks,
            ) from None
        highest, lowest, _, failed = self._highest.tolist()
        if failed >= 0:
            raise WithdrawnError(
                f"{self._heading}: rank {failed} gave up this step, because its backward "
                "pass or its join() block raised an exception",
                [failed],
            )
        return bool(highest == -lowest)

    def _gather(self, detail: object) -> list[Any]:
        """Every rank's ``detail``. It comes after `_all_equal`."""
        key = f"aiocoll.torch/status/{self._highest[2]}.{next(self._gathers)}"
        return self._group.allgather_object(detail, key=key).wait()

    def _average(self, everyone: dict[str, list[Report]]) -> None:
        for key, reports in everyone.items():
            averager = self._averagers[key]
            if problems := {r: each.problem for r, each in enumerate(reports) if each.problem}:
                rank = min(problems)
                raise WithdrawnError(
                    f"{self._heading}: rank {rank} gave up this step: {problems[rank]}", problems
                )
            self._require_same_use(reports)
            if len({each.digest for each in reports}) > 1:
                manifests = self._gather(averager.layout.manifest)
                require_alike(manifests, "DistributedOptimizer", self._group)
            # They differ after a round that failed on only some ranks.
            rounds = {each.round for each in reports}
            if len(rounds) > 1 and any(self._gather(averager.restart(max(rounds) + 1))):
                raise MismatchError(
                    f"{self._heading}: this backward pass met one that then failed on "
                    "another rank, so their gradients are mixed. Run it again"
                )
        for key, reports in everyone.items():
            self._averagers[key].start_the_rest(reports)
        for key in everyone:
            self._averagers[key].finish()

    def _require_same_step(self, everyone: dict[str, list[Report]]) -> None:
        positions = self.positions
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
            raise MismatchError(
                f"{self._heading}: rank {rank} is stepping optimizer {key}, but rank {other} "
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
        raise MismatchError(
            f"{self._heading}: {cause}. Where gradients may differ between ranks, call "
            "synchronize() before you unscale or use them"
        )


def give_up(group: Group) -> None:
    """Make the next status exchange fail on the other ranks, without waiting for them."""
    unlogged(group.allreduce({_NAME: np.array([0, 0, 0, group.rank], np.int64)}, "max"))
