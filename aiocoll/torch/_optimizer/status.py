"""The collective in which ranks tell each other where they are in their training loops.

It is one small allreduce of each rank's hash, and only ranks that differ go on to exchange details.
It has no key, so that it meets whatever a rank that has left its loop calls next, and both fail.
"""

import hashlib
import itertools
import marshal
from typing import Any

import numpy as np

import aiocoll
from aiocoll.torch._failures import ignore_failure

# Dict keys are matched, so no call of the user's can pair with this one.
_NAME = "DistributedOptimizer (if the ranks have uneven batches, use optimizer.join())"
_UNEVEN = "If the ranks have different numbers of batches, train inside `with optimizer.join():`"


class StatusExchange:
    """One status exchange, under way. ``number`` must grow with each one that this rank makes."""

    def __init__(self, group: aiocoll.Group, number: int, answer: object) -> None:
        self._group = group
        # Version 2 has no back-references, which would depend on how the value was built.
        digest = hashlib.blake2b(marshal.dumps(answer, 2), digest_size=7).digest()  # type: ignore[arg-type]
        code = int.from_bytes(digest)
        self._highest = np.array([code, -code, number, -1], np.int64)
        self._future = group.allreduce({_NAME: self._highest}, "max")
        self._gathers = itertools.count()

    def all_equal(self) -> bool:
        """Wait for every rank, and tell whether all gave the same answer."""
        try:
            self._future.wait()
        except aiocoll.MismatchError as error:
            raise aiocoll.MismatchError(
                f"{heading(self._group)}: this rank is still training, but another has gone on to "
                f"a different collective. {_UNEVEN}. If other tasks or threads make collectives "
                f"during training, give those a key\n{error}",
                error.calls,
            ) from None
        except aiocoll.PeerLostError as error:
            raise aiocoll.PeerLostError(
                f"{heading(self._group)}: a rank is gone while this one is still training. "
                f"{_UNEVEN}\n{error}",
                error.ranks,
            ) from None
        highest, lowest, _, failed = self._highest.tolist()
        if failed >= 0:
            raise aiocoll.WithdrawnError(
                f"{heading(self._group)}: rank {failed} gave up this step, because its backward "
                "pass or its join() block raised an exception",
                [failed],
            )
        return bool(highest == -lowest)

    def gather(self, detail: object) -> list[Any]:
        """Every rank's ``detail``. It comes after `all_equal`."""
        key = f"aiocoll.torch/status/{self._highest[2]}.{next(self._gathers)}"
        return self._group.allgather_object(detail, key=key).wait()


def give_up(group: aiocoll.Group) -> None:
    """Make the next status exchange fail on the other ranks, without waiting for them."""
    ignore_failure(group.allreduce({_NAME: np.array([0, 0, 0, group.rank], np.int64)}, "max"))


def heading(group: aiocoll.Group) -> str:
    return f"DistributedOptimizer in group {group.name!r}"
