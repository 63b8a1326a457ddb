"""What a feature is given: its rank, and ways to reach the others that do not use the backend."""

import os
import signal
import time
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from aiocoll._api.group import Group
from aiocoll._api.joining import join
from aiocoll._api.pending_join import Join
from aiocoll._core.future import Future
from aiocoll._launch.processes.worker import announce
from aiocoll.testing._conformance.arrays import Arrays
from aiocoll.testing._conformance.cases import Case, compare
from aiocoll.testing._conformance.reference import assert_same, expect

E = TypeVar("E", bound=Exception)

_POLL_SECONDS = 0.002
# Ranks are frozen on purpose, and only the feature that says so may take one for lost.
_HEARTBEAT_SECONDS = 3600


class SuiteRank:
    """One rank of one world size. It lasts for many features, and so does its `group`.

    ``place`` is the ``ipc://`` or ``file://`` address of a folder in which the ranks meet.
    """

    def __init__(self, backend: str, arrays: Arrays, place: str, pids: tuple[int, ...]) -> None:
        self.rank, self.n, self.last = pids.index(os.getpid()), len(pids), len(pids) - 1
        self.backend, self.arrays, self._place, self._pids = backend, arrays, place, pids
        self._folder = Path(place.partition("://")[2])
        self._joins = self._meetings = 0
        self.expecting("the backend opens")
        self.group = self.join().wait()
        kind = "cuda" if arrays.device else "cpu"
        expect(f"the backend for {kind} arrays", self.group.backends.get(kind), backend)

    def expecting(self, step: str) -> None:
        """Say what should happen next. That is reported if the rank fails, hangs or crashes."""
        announce(step)

    def join(self, **options: Any) -> Join[Group]:
        self._joins += 1
        name = f"check-{self.n}-{self._joins}"
        return join(
            name,
            rank=self.rank,
            world_size=self.n,
            address=f"{self._place}/{name}",
            backend=self.backend,
            device=self.arrays.device,
            **{"heartbeat_timeout": _HEARTBEAT_SECONDS, **options},
        )

    def compare(self, case: Case, seed: int, group: Group | None = None, **fixed: Any) -> None:
        given = "".join(f", {name} {value}" for name, value in fixed.items())
        self.expecting(f"{case.__name__} agrees with NumPy (seed {seed}{given})")
        compare([group or self.group], self.arrays, case, seed, **fixed)

    def full(self, value: int, count: int = 5, dtype: str = "int32") -> Any:
        return self.arrays.make(np.full(count, value, dtype))

    def holds(self, array: Any, value: int, count: int = 5, dtype: str = "int32") -> None:
        assert_same(self.arrays.read(array), np.full(count, value, dtype), "the array")

    def fails(self, future: Future[Any], kind: type[E]) -> E:
        try:
            result = future.wait()
        except kind as error:
            return error
        raise AssertionError(f"expected {kind.__name__}, got the result {result!r}")

    def usable(self, group: Group | None = None) -> None:
        group = group or self.group
        self.expecting(f"a sum over {group.world_size} ranks works afterwards")
        self.holds(group.allreduce(self.full(1)).wait(), group.world_size)

    def meet(self, *, without: int | None = None) -> None:
        """A barrier made of files."""
        self._meetings += 1
        paths = [self._folder / f"met-{self.n}-{self._meetings}-{rank}" for rank in range(self.n)]
        paths[self.rank].touch()
        for rank, path in enumerate(paths):
            while rank != without and not path.exists():
                time.sleep(_POLL_SECONDS)

    def signal(self, rank: int, number: signal.Signals) -> None:
        os.kill(self._pids[rank], number)
