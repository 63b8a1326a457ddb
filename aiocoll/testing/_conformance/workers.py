"""Starts the suite's processes, gives them features, and sees when one hangs or crashes."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

from aiocoll._core.errors import BackendUnavailableError
from aiocoll._launch.processes.start import GuardedProcesses
from aiocoll.testing._conformance.rank_info import OPENING

SIZE = 3
# Starting Python and an engine takes long on a busy machine, whatever a step's limit is.
_START_SECONDS = 120

# After one rank has failed, the others get this long to tell their side.
_GRACE_SECONDS = 0.3
_OUTPUT_LINES = 30


class WorkerProcesses:
    """The ranks of the suite. They are numbered as they report, so any local launcher will do."""

    def __init__(self, backend: str, device: str, launcher: Sequence[str], timeout: float) -> None:
        self._timeout = timeout
        self._guarded = GuardedProcesses()
        self._folder = Path(self._guarded.folder)
        self._children: list[subprocess.Popen[bytes]] = []
        self._pids: dict[Connection, int] = {}
        self.survives_killed_ranks = True
        self.fresh = True
        try:
            self._start(backend, device, launcher)
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        return len(self._pids)

    def run(self, feature: str, size: int, *, kills: bool = False) -> None:
        """Raise AssertionError unless it passes on every rank. After that, only `close`."""
        self.fresh = False
        # The smaller group has its ranks in another order, and leaves out the one that is killed.
        ranks = list(self._pids)[:size][:: 1 if size == SIZE else -1]
        for each in ranks:
            with suppress(OSError):  # Reading from it will tell.
                each.send((feature, [self._pids[other] for other in ranks]))
        expected = dict.fromkeys(ranks, "the feature starts")
        busy, faults = list(ranks), dict[Connection, str]()
        end = time.monotonic() + self._timeout
        while busy and wait(busy, max(end - time.monotonic(), 0)):
            for each in [each for each in busy if each.poll()]:
                try:
                    kind, text = each.recv()
                except (EOFError, OSError):
                    del self._pids[each]
                    each.close()
                    on_purpose = kills and each is ranks[-1]
                    kind, text = "passed" if on_purpose else "failed", "its process ended"
                if kind == "expecting":
                    expected[each] = text
                else:
                    busy.remove(each)
                if not faults:
                    limit = _START_SECONDS if OPENING in expected.values() else self._timeout
                    end = time.monotonic() + (_GRACE_SECONDS if kind == "failed" else limit)
                if kind == "failed":
                    faults[each] = text
        faults = faults or dict.fromkeys(busy, f"it hung: no progress in {self._timeout:g} s")
        if faults:
            raise self._failure(
                *(
                    f"rank {ranks.index(each)} of {size}, checking that {expected[each]}:\n  {text}"
                    for each, text in faults.items()
                )
            )

    def finish(self) -> None:
        """Let the processes end by themselves, and raise AssertionError unless they do so well."""
        live = set(self._pids.values())
        for each in self._pids:
            with suppress(OSError):
                each.send(None)
        for child in self._children:
            if len(self._children) == 1 or child.pid in live:
                try:
                    code = child.wait(self._timeout)
                except subprocess.TimeoutExpired:
                    got = f"it still ran after {self._timeout:g} s"
                else:
                    got = f"got {code}" if code else ""
                if got:
                    raise self._failure(f"a process with an open group: expected code 0, {got}")

    def close(self) -> None:
        for each, pid in self._pids.items():
            with suppress(EOFError, OSError):
                while each.poll():
                    each.recv()
                os.kill(pid, signal.SIGKILL)  # Still connected, so the id is still its own.
            each.close()
        self._pids.clear()
        for child in self._children:
            child.terminate()  # A launcher gets to clean up.
            with suppress(subprocess.TimeoutExpired):
                child.wait(5)
        self._guarded.close()

    def _start(self, backend: str, device: str, launcher: Sequence[str]) -> None:
        command = [word.replace("{n}", str(SIZE)) for word in launcher]
        command += [sys.executable, "-m", f"{__package__}.rank", backend, device, str(self._folder)]
        environment = {
            "OMP_NUM_THREADS": "1",
            **os.environ,
            "AIOCOLL_TOKEN": secrets.token_hex(16),
            # A plugin that only this process's path has, as under pytest, is found there too.
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        with socket.socket(socket.AF_UNIX) as server, open(self._folder / "output", "ab") as output:
            server.bind(str(self._folder / "suite"))
            server.listen()
            for _ in range(1 if launcher else SIZE):
                try:
                    child = self._guarded.start(command, environment, stdout=output, stderr=output)
                except OSError as error:
                    raise ValueError(f"cannot start {command[0]!r}: {error.strerror}") from None
                self._children.append(child)
            self._greet(server)

    def _greet(self, server: socket.socket) -> None:
        end = time.monotonic() + _START_SECONDS
        while self.size < SIZE:
            if wait([server], 0.05):
                each = Connection(server.accept()[0].detach())
                with suppress(EOFError):
                    if each.poll(max(end - time.monotonic(), 0)):
                        self._pids[each], reason, self.survives_killed_ranks = each.recv()
                        if reason:
                            raise BackendUnavailableError(reason)
            elif time.monotonic() > end or any(c.poll() is not None for c in self._children):
                failure = self._failure(f"only {self.size} of {SIZE} processes started")
                raise BackendUnavailableError(str(failure))

    def _failure(self, *lines: str) -> AssertionError:
        output = (self._folder / "output").read_text(errors="replace").strip().splitlines()
        tail = [f"  {line}" for line in output[-_OUTPUT_LINES:]]
        return AssertionError("\n".join([*lines, *(["their output:", *tail] if tail else [])]))
