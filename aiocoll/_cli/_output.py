"""Copying the ranks' output to ours, with a tag on every line.

It works on bytes, so any encoding passes, and on its own thread, so a slow reader holds up the
ranks but never their supervision.
"""

import math
import os
import select
import selectors
import threading
import time
from collections.abc import Callable
from typing import IO

# An unfinished line is held so that no other rank cuts into it, up to this age and length.
_HOLD_SECONDS = 0.5
_HOLD_BYTES = 16 * 2**20
# The most that a pipe holds on Linux, so one read empties it.
_READ_BYTES = 2**20
_POLL_SECONDS = 0.1


class _Sink:
    """One of our outputs. It knows whose line is unfinished, and ends it before another's."""

    def __init__(self, fd: int, on_error: Callable[[OSError], None]) -> None:
        self._fd = fd
        self._on_error = on_error
        self._unfinished: _Source | None = None
        self._broken = False

    def write(self, source: "_Source", text: bytes) -> None:
        if self._unfinished is not source:
            self.end_line(self._unfinished)
        start = b"" if self._unfinished is source else source.tag
        self._unfinished = None if text.endswith(b"\n") else source
        self._put(start + text[:-1].replace(b"\n", b"\n" + source.tag) + text[-1:])

    def end_line(self, source: "_Source | None") -> None:
        if source is not None and source is self._unfinished:
            self._unfinished = None
            self._put(b"\n")

    def _put(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest and not self._broken:
            try:
                rest = rest[os.write(self._fd, rest) :]
            except BlockingIOError:
                select.select([], [self._fd], [])
            except OSError as error:
                self._broken = True
                self._on_error(error)


class _Source:
    """One output of one rank."""

    def __init__(self, tag: bytes, pipe: IO[bytes], sink: _Sink) -> None:
        self.tag = tag
        self.pipe = pipe
        self.due = math.inf
        self._sink = sink
        self._held = bytearray()

    def feed(self, data: bytes) -> None:
        end = data.rfind(b"\n") + 1
        if end:
            self._held += data[:end]
            self.flush()
        self._held += data[end:]
        if len(self._held) > _HOLD_BYTES:
            self.flush()
        elif self._held:
            self.due = min(self.due, time.monotonic() + _HOLD_SECONDS)

    def flush(self) -> None:
        if self._held:
            self._sink.write(self, bytes(self._held))
        self._held.clear()
        self.due = math.inf

    def close(self) -> None:
        self.flush()
        self._sink.end_line(self)
        self.pipe.close()


class OutputCopier:
    """Copies the pipes given to ``add``. Its thread calls ``on_error`` if writing fails."""

    def __init__(self, on_error: Callable[[OSError], None]) -> None:
        self._stdout = _Sink(1, on_error)
        self._stderr = self._stdout if os.path.sameopenfile(1, 2) else _Sink(2, on_error)
        self._selector = selectors.DefaultSelector()
        self._finishing = False
        self._thread = threading.Thread(target=self._copy, name="aiocoll-output", daemon=True)

    def add(self, tag: str, stdout: IO[bytes], stderr: IO[bytes]) -> None:
        for pipe, sink in (stdout, self._stdout), (stderr, self._stderr):
            self._selector.register(pipe, selectors.EVENT_READ, _Source(tag.encode(), pipe, sink))

    def start(self) -> None:
        self._thread.start()

    def wait(self, timeout: float) -> None:
        """Wait for every writer to close its pipe."""
        self._thread.join(timeout)

    def finish(self) -> None:
        """Copy what the pipes hold now and stop, even if a daemon has kept one open."""
        self._finishing = True
        self._thread.join()

    def _copy(self) -> None:
        sources: set[_Source] = {key.data for key in self._selector.get_map().values()}
        last_round = False
        while sources and not last_round:
            last_round = self._finishing
            # Read first, and judge age as of now: time lost to a slow reader must not split lines.
            now = time.monotonic()
            for key, _ in self._selector.select(0 if last_round else _POLL_SECONDS):
                if data := os.read(key.fd, _READ_BYTES):
                    key.data.feed(data)
                else:
                    self._selector.unregister(key.fd)
                    sources.remove(key.data)
                    key.data.close()
            for source in sources:
                if source.due <= now:
                    source.flush()
        for source in sources:
            source.close()
        self._selector.close()
