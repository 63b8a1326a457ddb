"""How a call ended on one rank, and which rank's failure caused the others'."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from aiocoll._launch.processes.start import describe_exit


@dataclass
class Outcome:
    """How a function ended on one rank."""

    rank: int
    kind: Literal["returned", "raised", "died", "stopped"]
    order: int = 0  # 0 for the rank that ended first
    value: Any = None
    exception: BaseException | None = None  # None too if it could not be pickled
    traceback: str = ""
    consequence: bool = False  # what it raised only tells of another rank's trouble
    exit_code: int | None = None  # negative for a signal
    stacks: str = ""
    timed_out: bool = False  # stopped by the timeout, not after another rank's failure
    stdout: str = ""
    stderr: str = ""

    def describe(self) -> str:
        if self.kind == "raised":
            return f"rank {self.rank} raised:\n{self.traceback.rstrip()}"
        if self.kind == "died":
            assert self.exit_code is not None
            return f"rank {self.rank} {describe_exit(self.exit_code)}\n{self.stacks}".rstrip()
        if self.kind == "stopped":
            return f"rank {self.rank} was stopped here:\n{self.stacks.rstrip()}"
        return f"rank {self.rank} returned"


def first_failure(outcomes: Iterable[Outcome]) -> Outcome | None:
    """A rank's peers often report its loss before it reports why, so order alone misleads."""
    return min(
        (each for each in outcomes if each.kind != "returned"),
        key=lambda each: (each.kind == "stopped", each.consequence, each.order),
        default=None,
    )
