"""The parent's end of one of a pool's processes."""

import codecs
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing import Pipe
from typing import IO

from aiocoll._launch.processes.start import GuardedProcesses

_START = f"""
import sys
descriptors, sys.path[:], sys.argv[1:] = sys.argv[1:3], sys.argv[3:], []
from {__package__}.worker import main
main(*map(int, descriptors))
"""
# As much as a pipe can hold, so that one read empties it.
_READ_BYTES = 1 << 20


class Output:
    """One stream of a process. It is kept, or shown a whole line at a time after a tag."""

    def __init__(self, pipe: IO[bytes] | None, name: str) -> None:
        assert pipe is not None
        os.set_blocking(pipe.fileno(), False)
        self.pipe = pipe
        self.tag: str | None = None
        self._name = name
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""

    def read(self) -> None:
        if self.pipe.closed:
            return
        with contextlib.suppress(BlockingIOError):
            data = os.read(self.pipe.fileno(), _READ_BYTES)
            self._text += self._decoder.decode(data)
            if not data:
                self.pipe.close()
        if self.tag is not None:
            # A progress bar ends its lines with a carriage return.
            end = max(self._text.rfind("\n"), self._text.rfind("\r")) + 1
            lines, self._text = self._text[:end], self._text[end:]
            self._show(lines)

    def take(self) -> str:
        """Show the rest, or return all that was kept."""
        self.read()
        text, self._text = self._text, ""
        if self.tag is None:
            return text
        self._show(text and text + "\n")
        return ""

    def _show(self, lines: str) -> None:
        if lines and (stream := getattr(sys, self._name)):
            with contextlib.suppress(OSError, ValueError):
                stream.write("".join(f"{self.tag}{line}" for line in lines.splitlines(True)))
                stream.flush()


class Child:
    """A worker process, with its connection and its output."""

    def __init__(self, processes: GuardedProcesses, environment: Mapping[str, str]) -> None:
        self.connection, theirs = Pipe()
        self._dump = tempfile.TemporaryFile()  # noqa: SIM115
        descriptors = (theirs.fileno(), self._dump.fileno())
        with theirs:
            self.process = processes.start(
                [sys.executable, "-u", "-c", _START, *map(str, [*descriptors, *sys.path])],
                env={**environment, "PYTHONIOENCODING": "utf-8:backslashreplace"},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=descriptors,
            )
        self.outputs = Output(self.process.stdout, "stdout"), Output(self.process.stderr, "stderr")
        self.ready = False

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # Reading from it will tell.
            self.connection.send(message)

    def dumped(self) -> str:
        """The threads' stacks, if it crashed or was sent the signal for them."""
        return os.pread(self._dump.fileno(), _READ_BYTES, 0).decode(errors="replace")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        self.kill()
        for output in self.outputs:
            output.take()
            output.pipe.close()
        self.connection.close()
        self._dump.close()
