"""What goes to the ranks, and what comes back."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from aiocoll.testing._pytest.options import Options


class Local(Enum):
    """An argument that each rank makes for itself."""

    GROUP = "group"
    MONKEYPATCH = "monkeypatch"


@dataclass(frozen=True)
class Surroundings:
    """What a rank needs of pytest's configuration."""

    warning_filters: list[bytes]
    pytest_arguments: tuple[str, ...]
    rewritten_modules: list[str]
    root: Path
    # Imported first, since values may refer to them and `sys.path` may not lead to them.
    files: list[Path]


@dataclass(frozen=True)
class NamedTest:
    """A test in the last of `Surroundings.files`."""

    classes: list[str]
    name: str
    attributes: dict[str, bytes]


@dataclass(frozen=True)
class Request:
    """What the ranks are to run, and where they meet."""

    surroundings: Surroundings
    # A test, or a pickled fixture, or None to do nothing but the imports.
    target: NamedTest | bytes | None
    arguments: dict[str, bytes | Local]
    options: Options
    address: str
    token: str
    # The value of the ``anyio_backend`` fixture.
    event_loop: Any


class Ending(Enum):
    """The ways of not passing, in the order in which they explain one another."""

    CRASHED = 0
    FAILED = 1
    XFAILED = 2
    SKIPPED = 3
    HUNG = 4
    LOST_PEER = 5
    STOPPED = 6


@dataclass(frozen=True)
class Report:
    """Why a rank did not pass."""

    ending: Ending
    summary: str = ""
    detail: str = ""
    exception: bytes | None = None
    when: float = 0.0


class RankEnded(Exception):
    """Carries the report of a rank that did not pass."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
