"""Copying the ranks' output to ours, with a tag on every line, as bytes of any encoding."""

import math
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import IO, Any

# An unfinished line is held so that no other rank cuts into it, up to this age and length.
_HOLD_SECONDS = 0.5
_HOLD_BYTES = 16 * 2**20
# The most that a pipe holds on Linux, so one read empties it.
_READ_BYTES = 2**20


class Sink:
    """One of our outputs. It knows whose line is unfinished, and ends it before another's."""

    def __init__(self, put: Callable[[bytes], object]) -> None:
        self._put = put
        self._unfinished: _Source | None = None
        self._returned = False  # The last byte was a carriage return.

    def write(self, source: "_Source", text: bytearray) -> None:
        tag = b"[%d] " % source.rank
        if self._unfinished is not source:
            self.end_line(self._unfinished)
        # A progress bar draws over the start of its line, and so over the tag.
        redraws = self._returned and not text.startswith(b"\n")
        start = b"" if self._unfinished and not redraws else tag
        self._returned = text.endswith(b"\r")
        self._unfinished = None if text.endswith(b"\n") else source
        self._put(start + tag.join(text.splitlines(keepends=True)))

    def end_line(self, source: "_Source | None") -> None:
        if source is not None and source is self._unfinished:
            self._unfinished = None
            self._put(b"\n")


class _Source:
    """One output of one rank."""

    def __init__(self, rank: int, pipe: IO[bytes], sink: Sink) -> None:
        self.rank, self.pipe, self._sink = rank, pipe, sink
        self._held, self._due = bytearray(), math.inf

    def read(self) -> None:
        self._held += (data := os.read(self.pipe.fileno(), _READ_BYTES))
        if not data:
            self.pipe.close()

    def pass_on(self, now: float) -> None:
        """Write the whole lines, or else an unfinished one that has been held for long enough."""
        if self.pipe.closed:
            self.flush()
        elif end := self._held.rfind(b"\n") + 1:
            self._write(end)
        elif self._due <= now or len(self._held) > _HOLD_BYTES:
            self._write(len(self._held))
        if self._held:
            self._due = min(self._due, time.monotonic() + _HOLD_SECONDS)

    def flush(self) -> None:
        if self._held:
            self._write(len(self._held))
        self._sink.end_line(self)

    def _write(self, end: int) -> None:
        self._sink.write(self, self._held[:end])
        del self._held[:end]
        self._due = math.inf


class Output:
    """The pipes of several ranks. Unless it is ``live``, it keeps what they say until `flush`."""

    def __init__(self, stdout: Sink, stderr: Sink, live: bool = True) -> None:
        self._stdout, self._stderr, self._live = stdout, stderr, live
        self._sources: list[_Source] = []

    def add(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        pairs = (process.stdout, self._stdout), (process.stderr, self._stderr)
        self._sources += [_Source(rank, pipe, sink) for pipe, sink in pairs if pipe]

    def open_pipes(self) -> dict[Any, _Source]:
        return {source.pipe: source for source in self._sources if not source.pipe.closed}

    def copy(self, timeout: float, also_wake_for: Sequence[Any] = ()) -> list[Any]:
        """Wait for output, take in what has come, and list all that was ready to be read."""
        # Read first, and judge age as of now: time lost to a slow reader must not split lines.
        now, pipes = time.monotonic(), self.open_pipes()
        ready = wait([*pipes, *also_wake_for], timeout)
        for pipe in pipes.keys() & ready:
            pipes[pipe].read()
        for source in self._sources if self._live else ():
            source.pass_on(now)
        return ready

    def flush(self) -> None:
        """Write all that has come so far, rank by rank."""
        self.copy(0)
        for source in sorted(self._sources, key=lambda source: source.rank):
            source.flush()
        self._sources = list(self.open_pipes().values())

    def close(self) -> None:
        """Copy what the pipes hold now and stop, even if a daemon has kept one open."""
        self.flush()
        for pipe in self.open_pipes():
            pipe.close()
