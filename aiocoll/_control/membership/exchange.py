"""The bookkeeping of an allgather through the hub, with no I/O."""

from collections import Counter, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from aiocoll._control.transport.messages import Column, Failure, Key, Part, Result

# An exchange with this tag goes on without the ranks that have gone, whose parts are left empty.
AMONG_SURVIVORS = "aiocoll.regroup"
# But a rank that has retired gets this part, so that all count the same majority.
RETIRED = b"\xc1"  # No MessagePack value begins with it.


class Contributor:
    """One rank's exchanges, and what it must tell a new hub about them."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._uses: Counter[str] = Counter()
        self._seen = 0
        self.pending: dict[Key, Part] = {}
        # A hub can die having told only some ranks, so results are kept until all have them.
        self.results: deque[Result] = deque()

    def start(self, tag: str, data: bytes) -> Part:
        part = Part((tag, self._uses[tag]), self._rank, data, self._seen)
        self._uses[tag] += 1
        self.pending[part.key] = part
        return part

    def finish(self, outcome: Result | Failure) -> bool:
        """Record an outcome, and say whether it is news."""
        if self.pending.pop(outcome.key, None) is None:
            return False
        if isinstance(outcome, Result):
            self._seen += 1
            self.results.append(outcome)
            while len(self.results) > max(self._seen - outcome.stable, 0):
                self.results.popleft()
        return True


@dataclass
class _Round:
    """One undecided exchange."""

    parts: dict[int, Part] = field(default_factory=dict)
    waiting: list[int] = field(default_factory=list)
    blamed: list[int] = field(default_factory=list)


class Gatherer:
    """The hub's side: gathers parts, and decides each exchange."""

    def __init__(self, size: int, retired: Collection[int]) -> None:
        self._retired = retired
        self._size = size
        self._rounds: dict[Key, _Round] = {}
        self._recovered: dict[Key, Result] = {}

    def add(self, part: Part, waiting: bool = True) -> None:
        if part.rank < self._size:
            round_ = self._rounds.setdefault(part.key, _Round())
            round_.parts[part.rank] = part
            if waiting:
                round_.waiting.append(part.rank)

    def recover(self, results: Iterable[Result]) -> None:
        """Learn what an earlier hub decided."""
        self._recovered.update((result.key, result) for result in results)

    def undecided(self) -> list[Key]:
        return list(self._rounds)

    def parts_of(self, ranks: Collection[int]) -> list[Part]:
        return [p for r in self._rounds.values() for p in r.parts.values() if p.rank in ranks]

    def lacking(self, key: Key, gone: Collection[int]) -> list[int]:
        parts = self._rounds[key].parts if key in self._rounds else range(self._size)
        return [rank for rank in range(self._size) if rank not in parts and rank not in gone]

    def decide(self, key: Key, gone: Collection[int]) -> tuple[list[int], Result | Failure] | None:
        """Decide an exchange if it is whole, or if it lacks a rank in ``gone``.

        Returns the ranks that wait for it, and its outcome.
        """
        round_ = self._rounds.get(key)
        if round_ is None:
            return None
        parts = round_.parts
        result = self._recovered.get(key)
        if result is None and key[0] == AMONG_SURVIVORS:
            if len(parts) + len(gone) < self._size or self.lacking(key, gone):
                return None
            result = self._result(key, {r: part for r, part in parts.items() if r not in gone})
        elif result is None and len(parts) == self._size:
            result = self._result(key, parts)
        if result is not None:
            del self._rounds[key]
            return round_.waiting, result
        absent = [rank for rank in gone if rank not in parts]
        if not absent:
            return None
        # The round stays until the last rank has come, so that all are told the same.
        round_.blamed = round_.blamed or sorted(absent)
        if len(parts) + len(absent) == self._size:
            del self._rounds[key]
        waiting, round_.waiting = round_.waiting, []
        return waiting, Failure(key, round_.blamed)

    def _result(self, key: Key, parts: dict[int, Part]) -> Result:
        given = dict.fromkeys(self._retired, RETIRED) | {r: it.data for r, it in parts.items()}
        data = Column.pack(given.get(rank, b"") for rank in range(self._size))
        return Result(key, data, min(part.seen for part in parts.values()))
