"""How a call ended on one rank."""

from dataclasses import dataclass
from typing import Any, Literal

from aiocoll._core.errors import PeerLostError, WithdrawnError
from aiocoll._launch.processes.start import describe_exit


@dataclass
class RankOutcome:
    """How a function ended on one rank. Until then it may report that it is "running"."""

    kind: Literal["running", "returned", "raised", "died", "stopped"]
    value: Any = None  # The result or the exception; None for one that could not be pickled.
    where: str = ""  # The traceback, or the stacks of its threads and tasks.
    step: str = ""  # The last that it announced.
    rank: int = 0
    consequence: bool = False  # What it raised only tells of another rank's trouble.
    exit_code: int = 0  # Negative for a signal.
    timed_out: bool = False  # Stopped by the timeout, not after another rank's failure.

    def describe(self) -> str:
        words = {"died": describe_exit(self.exit_code), "stopped": "was stopped here"}
        return f"rank {self.rank} {words.get(self.kind, self.kind)}:\n{self.where}".rstrip(":\n")

    def blame(self) -> tuple[int, int]:
        """Sorts the cause first: a rank's peers often report its loss before it reports why."""
        if self.kind == "returned":
            return 2, self.rank
        return self.kind == "stopped", self.consequence


def is_consequence(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_consequence, error.exceptions))
    return any(
        isinstance(each, PeerLostError | WithdrawnError) and not isinstance(each, TimeoutError)
        for each in (error, error.__cause__)
    )
