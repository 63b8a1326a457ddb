"""Finds which of this process's ancestors set a variable. Without /proc, none is known."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from aiocoll._launch.launchers.variables import Environ, text


def ancestors() -> Iterator[tuple[int, bytes, Environ]]:
    """Each one's id, start time and initial environment, which is empty if it cannot be read."""
    pid = os.getppid()
    with suppress(OSError):
        while pid:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            entries = []
            with suppress(OSError):
                entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
            yield pid, fields[19], dict(entry.partition("=")[::2] for entry in entries)
            pid = int(fields[1])


def launching_process(variable: str) -> tuple[int, bytes]:
    """The id and start time of the ancestor that set ``variable``, past any wrapper scripts."""
    setters = ((pid, started) for pid, started, environ in ancestors() if variable not in environ)
    return next(setters, (os.getppid(), b""))


def age(environ: Environ, variables: Iterable[str]) -> int:
    """How many ancestors in a row were started with the same values of all these variables."""
    values = {variable: text(environ, variable) for variable in variables}
    alike = (
        all(text(theirs, variable) == value for variable, value in values.items())
        for _, _, theirs in ancestors()
    )
    return sum(takewhile(bool, alike))
