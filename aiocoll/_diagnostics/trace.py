"""Writes a rank's recent operations in the Trace Event format of Chrome and Perfetto."""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

from aiocoll._core import reactor
from aiocoll._core.call_keys import decode_key
from aiocoll._core.future import Future, Promise
from aiocoll._core.threads import run_alone
from aiocoll._diagnostics.history import Span

_log = logging.getLogger("aiocoll")

SUFFIX = ".trace.json"
# Writing holds the GIL, so it takes this many events at a time and then lets the loop have that.
_BATCH = 32
_PAUSE_SECONDS = 0.00005


class Trace:
    """One rank's trace files. With a ``folder``, that of AIOCOLL_TRACE, it keeps one there."""

    def __init__(
        self,
        folder: str | None,
        name: str,
        generation: str,
        rank: int,
        labels: Sequence[str],
        recent: Callable[[], Iterator[Span]],
    ) -> None:
        safe_name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:64]
        self._file_name = f"{safe_name}-{generation[:8]}-rank{rank}{SUFFIX}"
        self._title = f"{name} ({generation[:8]}), rank {rank} ({labels[rank]})"
        self._rank, self._labels, self._recent = rank, labels, recent
        self.folder = folder
        self.dumps: set[Future[Path]] = set()
        """Those that are being written."""
        self._replacing = threading.Lock()
        self._saved_ns = 0

    def dump(self, path: str | os.PathLike[str]) -> Future[Path]:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must be a str or a Path, not {type(path).__name__}")
        if not (text := os.fsdecode(path)):
            raise ValueError("path is empty. Name a file or a folder")
        target, spans = Path(os.path.abspath(os.path.expanduser(text))), self._recent()
        written: Promise[Path] = Promise()

        def write() -> None:
            try:
                is_folder = text.endswith(os.sep) or target.is_dir()
                file = target / self._file_name if is_folder else target
                self._write(_opened(file, os.replace), spans, hurry=False)
            except Exception as error:
                written.set_exception(error)
            else:
                written.set_result(file)
            self.dumps.discard(written)

        self.dumps.add(written)
        # Starting a thread waits for it to run, which the caller's loop should not.
        reactor.loop().call_soon_threadsafe(run_alone, write, "aiocoll-trace")
        return written

    def save(self, *, hurry: bool) -> None:
        """Replace the file in the folder. It blocks. In a ``hurry``, it also keeps the GIL."""
        assert self.folder is not None
        replace = partial(self._replace_older, time.monotonic_ns())
        try:
            self._write(_opened(Path(self.folder, self._file_name), replace), self._recent(), hurry)
        except OSError as error:
            _log.error("cannot write the trace that AIOCOLL_TRACE asks for: %s", error)

    def _replace_older(self, taken_ns: int, draft: Path, file: Path) -> None:
        """A slow writer must not undo the work of one that started later."""
        with self._replacing:
            if taken_ns >= self._saved_ns:
                self._saved_ns = taken_ns
                os.replace(draft, file)

    def _write(
        self, opening: AbstractContextManager[IO[str]], spans: Iterator[Span], hurry: bool
    ) -> None:
        events, start = self._events(spans), '{"traceEvents": ['
        with opening as file:
            while batch := list(islice(events, _BATCH)):
                file.write(start + json.dumps(batch)[1:-1])
                start = ", "
                if not hurry:
                    time.sleep(_PAUSE_SECONDS)
            file.write("]}")

    def _events(self, spans: Iterator[Span]) -> Iterator[dict[str, object]]:
        where = {"pid": self._rank, "tid": 0}
        yield {"ph": "M", "name": "process_name", "args": {"name": self._title}, **where}
        epoch_ns = time.time_ns() - time.monotonic_ns()
        # Operations overlap, so they are what the format calls async events.
        for number, span in enumerate(spans):
            details: dict[str, object] = {"call": span.signature}
            if span.key:
                details["key"] = decode_key(span.key)
            if span.peer is not None:
                details["peer"], details["peer_label"] = span.peer, self._labels[span.peer]
            details["outcome"] = span.outcome
            common = {"cat": "aiocoll", "name": span.kind, "id2": {"local": hex(number)}, **where}
            yield {"ph": "b", "ts": (epoch_ns + span.began_ns) / 1000, "args": details, **common}
            yield {"ph": "e", "ts": (epoch_ns + span.ended_ns) / 1000, **common}


@contextmanager
def _opened(path: Path, replace: Callable[[Path, Path], None]) -> Iterator[IO[str]]:
    """Readers find the old file or the whole new one."""
    if path.exists() and not path.is_file():  # A pipe or a device, which must stay one.
        with path.open("w") as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".aiocoll-{os.urandom(8).hex()}.part")
    try:
        with draft.open("x") as file:
            yield file
        replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
