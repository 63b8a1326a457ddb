"""A bounded record of recent operations, in the Trace Event format of Chrome and Perfetto."""

import json
import logging
import os
import re
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from aiocoll._core.validation import decode_key
from aiocoll._runtime.operation import Operation

_log = logging.getLogger("aiocoll")

SUFFIX = ".trace.json"
_MOST_OPERATIONS = 10_000
_MOST_CHARACTERS = 200


class Trace:
    """One rank's recent operations, and the file that they are written to."""

    def __init__(self, folder: str, name: str, generation: str, rank: int) -> None:
        safe_name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:64]
        self._path = Path(folder, f"{safe_name}-{generation[:8]}-rank{rank}{SUFFIX}")
        self._title = f"{name} ({generation[:8]}), rank {rank}"
        self._rank = rank
        self._open: dict[Operation[Any], int] = {}
        self._ended: deque[tuple[int, int, str, dict[str, object]]] = deque(maxlen=_MOST_OPERATIONS)
        self._writing = threading.Lock()

    def follow(self, operation: Operation[Any]) -> None:
        self._open[operation] = time.time_ns()
        operation._subscribe(self._end)

    def write(self) -> None:
        """Replace the file with what is known now. It blocks."""
        now = time.time_ns()
        spans = list(self._ended.copy())
        spans += (_span(each, began, now, "pending") for each, began in self._open.copy().items())
        where = {"pid": self._rank, "tid": 0}
        events: list[dict[str, object]] = [
            {"ph": "M", "name": "process_name", "args": {"name": self._title}, **where}
        ]
        # Operations overlap, so they are what the format calls async events.
        for number, (began, ended, kind, details) in enumerate(spans):
            common = {"cat": "aiocoll", "name": kind, "id2": {"local": hex(number)}, **where}
            events.append({"ph": "b", "ts": began / 1000, "args": details, **common})
            events.append({"ph": "e", "ts": ended / 1000, **common})
        try:
            with self._writing:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                draft = self._path.with_suffix(".part")
                with draft.open("w") as file:
                    json.dump({"traceEvents": events}, file)
                os.replace(draft, self._path)
        except OSError as error:
            _log.error("cannot write the trace that AIOCOLL_TRACE asks for: %s", error)

    def _end(self, operation: Operation[Any]) -> None:
        failure = operation._failure  # Not exception(), which would count as reading it.
        outcome = "ok" if failure is None else type(failure.error).__name__
        self._ended.append(_span(operation, self._open.pop(operation), time.time_ns(), outcome))


def _span(
    operation: Operation[Any], began: int, ended: int, outcome: str
) -> tuple[int, int, str, dict[str, object]]:
    details: dict[str, object] = {"call": operation._signature[:_MOST_CHARACTERS]}
    if operation._key:
        details["key"] = decode_key(operation._key)
    if operation._peer is not None:
        details["peer"] = operation._peer
    return began, ended, operation._kind, {**details, "outcome": outcome}
