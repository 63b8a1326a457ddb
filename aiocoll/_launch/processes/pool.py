"""Fresh Python processes that run one function after another, and never outlive their parent."""

import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from aiocoll._launch.processes import worker
from aiocoll._launch.processes.outcome import RankOutcome
from aiocoll._launch.processes.output import Output, Sink
from aiocoll._launch.processes.pickling import pack, unpack
from aiocoll._launch.processes.start import GuardedProcesses, describe_exit, import_path

# Starting Python takes long on a busy machine, whatever a call's limit is.
START_SECONDS = 120
_STACKS_SECONDS = 2.0
_DUMP_SECONDS = 0.3
_EXIT_SECONDS = 5.0
# How soon an interruption is seen, or a death whose connection a forked child keeps open.
_WAKE_SECONDS = 0.1


@dataclass
class _Child:
    """The parent's end of one process. One that a launcher started has no ``process``."""

    connection: Connection
    pid: int
    process: subprocess.Popen[bytes] | None
    step: str = ""

    def send(self, message: object) -> None:
        with suppress(OSError):  # Reading from it will tell.
            self.connection.send(message)

    def has_exited(self) -> bool:
        return self.process is not None and self.process.poll() is not None

    def signal(self, number: int) -> None:
        if self.process:
            return self.process.send_signal(number)
        with suppress(EOFError, OSError):
            while self.connection.poll():
                self.connection.recv_bytes()
            os.kill(self.pid, number)  # Still connected, so the id is still its own.

    def end(self) -> int:
        self.signal(signal.SIGKILL)
        self.connection.close()
        return self.process.wait() if self.process else 0


class Pool:
    """Reusable processes, one for each rank, for one thread at a time.

    They have OMP_NUM_THREADS set to ``threads``, unless this process sets it. A ``launcher``
    starts them all at the first call, with ``{n}`` for their number. Their output goes to ``log``,
    or else with tags to `sys.stdout` and `sys.stderr`: as it comes if ``live``, or after each call.
    Once any thread sets ``interrupt``, `run` raises InterruptedError.
    """

    def __init__(
        self,
        threads: int = 1,
        *,
        launcher: Sequence[str] = (),
        log: IO[bytes] | None = None,
        live: bool = True,
        interrupt: threading.Event | None = None,
    ) -> None:
        self._defaults = {"OMP_NUM_THREADS": str(threads)}
        self._launcher, self._log = launcher, log or subprocess.PIPE
        self._interrupt = interrupt or threading.Event()
        self._output = Output(Sink(partial(_show, "stdout")), Sink(partial(_show, "stderr")), live)
        self._launched: subprocess.Popen[bytes] | None = None
        self.children: dict[int, _Child] = {}
        self.processes = GuardedProcesses()
        self.folder = self.processes.folder

    def run(
        self,
        function: Callable[[int], object],
        size: int,
        *,
        env: Sequence[Mapping[str, str | None]] | None = None,
        timeout: float = math.inf,
        grace: float = 1.0,
    ) -> list[RankOutcome]:
        """Call ``function(rank)`` on ``size`` processes. An exception here closes the pool.

        With ``env`` it has this process's present path, directory and variables, but for those in
        ``env[rank]``, where None unsets. ``timeout`` counts from when the processes are up. After
        one rank has failed, the others get ``grace`` seconds to tell their side. The outcomes
        start with the failures, the cause first, and go on in rank order.
        """
        try:
            packed = pack(function, "The function")
            self._start(size)
            for rank in range(size):
                variables = {**self._defaults, **os.environ, **env[rank]} if env else None
                self.children[rank].send((packed, rank, variables, sys.path, os.getcwd()))
            outcomes = self._gather(list(range(size)), timeout, grace)
        except BaseException:
            self.close(0)
            raise
        self._output.flush()
        return sorted(outcomes, key=RankOutcome.blame)

    def close(self, patience: float = _EXIT_SECONDS) -> list[int | None]:
        """Let the processes exit, and list their exit codes or the launcher's, None if it is late.

        Then kill what is left, their descendants too.
        """
        if self.processes.closed:
            return []
        children = self.children.values()
        started = list(filter(None, [self._launched, *(child.process for child in children)]))
        try:
            for child in children if patience else ():
                child.send(None)
            end = time.monotonic() + patience
            while None in (codes := [process.poll() for process in started]):
                if time.monotonic() >= end or self._interrupt.is_set():
                    break
                self._output.copy(0.01)
            return codes
        finally:
            self._kill(list(self.children))
            if self._launched:
                self._launched.terminate()  # It gets to clean up.
                with suppress(subprocess.TimeoutExpired):
                    self._launched.wait(_EXIT_SECONDS)
            self.processes.close()
            self._output.close()

    def _start(self, size: int) -> None:
        self._kill([rank for rank, child in self.children.items() if child.has_exited()])
        if not (missing := [rank for rank in range(size) if rank not in self.children]):
            return
        with socket.create_server(f"{self.folder}/pool", family=socket.AF_UNIX) as server:
            if launcher := [word.replace("{n}", str(size)) for word in self._launcher]:
                self._launched = self._start_process(0, launcher)
            started = {rank: self._start_process(rank) for rank in missing if not launcher}
            watched = list(filter(None, [self._launched, *started.values()]))
            end = time.monotonic() + START_SECONDS
            while missing:
                exits = [describe_exit(it.returncode) for it in watched if it.poll() is not None]
                if exits or time.monotonic() > end:
                    why = f"before one {exits[0]}" if exits else f"in {START_SECONDS} s"
                    count = size - len(missing)
                    raise RuntimeError(f"only {count} of {size} processes started {why}")
                if self._wait([server], _WAKE_SECONDS):
                    connection = Connection(server.accept()[0].detach())
                    os.set_blocking(connection.fileno(), True)  # despite socket.setdefaulttimeout
                    with suppress(EOFError):
                        if not connection.poll(START_SECONDS):
                            continue
                        rank, pid = connection.recv()
                        # A launcher's are numbered as they report, so any local one will do.
                        missing.remove(rank := missing[0] if launcher else rank)
                        self.children[rank] = _Child(connection, pid, started.get(rank))
        os.unlink(f"{self.folder}/pool")

    def _start_process(self, rank: int, launcher: Sequence[str] = ()) -> subprocess.Popen[bytes]:
        python = [sys.executable, "-uPc", f"from {worker.__name__} import main; main()"]
        own = {"PYTHONPATH": import_path(), "PYTHONIOENCODING": "utf-8:backslashreplace"}
        command = [*launcher, *python, self.folder, str(rank)]
        env = {**self._defaults, **os.environ, **own}
        process = self.processes.start(command, env, stdout=self._log, stderr=self._log)
        self._output.add(rank, process)
        return process

    def _gather(self, busy: list[int], timeout: float, grace: float) -> list[RankOutcome]:
        """The outcomes, in the order in which they came."""
        ended, deadline, cutoff = [], time.monotonic() + timeout, math.inf
        while busy and (heard := self._hear(busy, min(deadline, cutoff))):
            if heard.kind == "running":
                deadline = time.monotonic() + timeout
                continue
            busy.remove(heard.rank)
            ended.append(heard)
            if heard.kind != "returned":
                # The rank that is the cause may still be cleaning up.
                cutoff = min(cutoff, time.monotonic() + grace * (5 if heard.consequence else 1))
        return ended + [replace(each, timed_out=deadline < cutoff) for each in self._stop(busy)]

    def _stop(self, busy: list[int]) -> list[RankOutcome]:
        """Kill them, but only once all have said where they are: a death wakes the others."""
        steps = {rank: self.children[rank].step for rank in busy}
        for rank in busy:
            self.children[rank].send("stacks")
        silent, stacks, end = busy.copy(), {}, time.monotonic() + _STACKS_SECONDS
        while silent and (heard := self._hear(silent, end)):
            if heard.kind != "running":
                silent.remove(heard.rank)
                stacks[heard.rank] = heard.where or heard.describe()
        for rank in silent:
            self.children[rank].signal(worker.DUMP_SIGNAL)
        if silent:
            time.sleep(_DUMP_SECONDS)
        for rank in silent:
            stacks[rank] = self._dumped(self.children[rank]) or "(no stack: the process was frozen)"
        self._kill(busy)
        return [RankOutcome("stopped", None, stacks[rank], steps[rank], rank) for rank in busy]

    def _kill(self, ranks: Sequence[int]) -> None:
        children = [self.children.pop(rank) for rank in ranks if rank in self.children]
        for child in children:
            child.signal(signal.SIGKILL)  # all at once, before any reports the loss of another
        for child in children:
            child.end()

    def _wait(self, sources: Sequence[Any], timeout: float) -> list[Any]:
        if self._interrupt.is_set():
            raise InterruptedError("The processes were stopped on request.")
        return self._output.copy(max(0, min(timeout, _WAKE_SECONDS)), sources)

    def _hear(self, ranks: Sequence[int], end: float) -> RankOutcome | None:
        """The next message or death among ``ranks``, or None at the time ``end``."""
        children = {rank: self.children[rank] for rank in ranks}
        while True:
            left = end - time.monotonic()
            ready = self._wait([child.connection for child in children.values()], left)
            for rank, child in children.items():
                if child.connection in ready or child.has_exited():
                    outcome = self._receive(rank, child)
                    child.step = outcome.step or child.step
                    return replace(outcome, rank=rank, step=child.step)
            if left <= 0:
                return None

    def _receive(self, rank: int, child: _Child) -> RankOutcome:
        outcome: RankOutcome | None = None
        with suppress(EOFError, OSError):
            outcome = child.connection.recv() if child.connection.poll() else None
        if outcome is None:
            if child.process:
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(_EXIT_SECONDS)
            code = self.children.pop(rank).end()
            return RankOutcome("died", where=self._dumped(child), exit_code=code)
        try:
            return replace(outcome, value=outcome.value and unpack(outcome.value, "The result"))
        except TypeError as error:
            unreadable = RankOutcome("raised", error, f"TypeError: {error}")
            return unreadable if outcome.kind == "returned" else replace(outcome, value=None)

    def _dumped(self, child: _Child) -> str:
        """The threads' stacks, if it crashed or was sent the signal for them."""
        return Path(self.folder, f"stacks.{child.pid}").read_text(errors="replace")


def _show(name: str, data: bytes) -> None:
    if stream := getattr(sys, name):
        with suppress(OSError, ValueError):
            stream.write(data.decode(errors="replace"))
            stream.flush()
