"""Runs a command as this host's ranks, passes signals on, and stops all when one fails."""

import contextlib
import math
import os
import queue
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import click

from aiocoll._cli._output import OutputCopier
from aiocoll._launch.processes.start import (
    GuardedProcesses,
    describe_exit,
    rank_variables,
    threads_for_each,
)

GRACE_SECONDS = 5.0

# After a failure, other ranks get this long to print errors of their own before they are stopped.
_SETTLE_SECONDS = 0.5
# Wrappers such as timeout deliver one interrupt twice, which must not count as insisting.
_ECHO_SECONDS = 0.2
# What the ranks left running gets this long between SIGTERM and SIGKILL.
_LEFTOVER_SECONDS = 1.0
# A signal that lands on another thread does not wake the main one, which runs the handlers.
_WAKE_SECONDS = 0.2


@dataclass(frozen=True)
class NodeLayout:
    """This host's part in a job. With no ``address``, the job meets at one of its own."""

    ranks: int
    nodes: int = 1
    node_rank: int = 0
    address: str | None = None


def launch(
    command: Sequence[str], layout: NodeLayout, *, grace: float = GRACE_SECONDS, tag: bool = True
) -> int:
    """Run ``command`` once for each rank and return the job's exit code.

    Without ``tag``, the ranks write straight to this process's output.
    """
    if os.name != "posix":
        raise click.ClickException("Starting ranks needs a POSIX system.")
    try:
        supervisor = _Supervisor(grace, tag)
        with supervisor.taking_signals():
            try:
                for rank, environment in _environments(layout, supervisor.processes.folder):
                    supervisor.start(rank, command, environment)
                supervisor.supervise()
            finally:
                supervisor.processes.close()
    except OSError as error:
        raise click.ClickException(f"Cannot start the ranks: {error}") from error
    return supervisor.report()


def _environments(layout: NodeLayout, directory: str) -> Iterator[tuple[int, dict[str, str]]]:
    world_size = layout.ranks * layout.nodes
    common = {
        "OMP_NUM_THREADS": str(threads_for_each(layout.ranks)),
        "PYTHONUNBUFFERED": "1",
        **os.environ,
        "AIOCOLL_ADDRESS": layout.address or f"ipc://{directory}/rendezvous",
    }
    # Others meet at an address that the user chose, and only the user's token is known to them.
    if layout.address is None:
        common["AIOCOLL_TOKEN"] = secrets.token_hex(32)
    for local in range(layout.ranks):
        rank = layout.node_rank * layout.ranks + local
        yield rank, common | rank_variables(rank, world_size, local, layout.ranks)


class _Supervisor:
    """Watches this host's ranks until all have ended.

    Signal handlers and helper threads only post events; ``supervise`` runs them, one at a time.
    """

    def __init__(self, grace: float, tag: bool) -> None:
        self._grace = grace
        self._tag = tag
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._output = OutputCopier(
            lambda error: self._events.put(partial(self._on_lost_output, error))
        )
        self._timer: tuple[float, Callable[[], None]] | None = None
        self._stopping = False
        self._interrupted_at: float | None = None
        self._exit_code = 0
        self._notes: list[str] = []
        self.processes = GuardedProcesses()

    @contextlib.contextmanager
    def taking_signals(self) -> Iterator[None]:
        actions = {
            signal.SIGHUP: self._on_stop_signal,
            signal.SIGINT: self._on_stop_signal,
            signal.SIGQUIT: self._on_stop_signal,
            signal.SIGTERM: self._on_stop_signal,
            signal.SIGTSTP: self._on_suspend,
            # Not to the whole group: these would kill helper processes that do not expect them.
            signal.SIGUSR1: self._signal_ranks,
            signal.SIGUSR2: self._signal_ranks,
        }

        def post(number: int, _frame: object) -> None:
            self._events.put(partial(actions[signal.Signals(number)], number))

        with contextlib.ExitStack() as restore:
            for number in actions:
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    restore.callback(signal.signal, number, signal.signal(number, post))
            yield

    def start(self, rank: int, command: Sequence[str], environment: Mapping[str, str]) -> None:
        output = subprocess.PIPE if self._tag else None
        process = self._running[rank] = self.processes.start(
            command,
            env=environment,
            # Reading the terminal from outside its foreground group would suspend the job.
            stdin=None if rank == 0 and not os.isatty(0) else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        if process.stdout and process.stderr:
            self._output.add(f"[{rank}] ", process.stdout, process.stderr)
        threading.Thread(
            target=lambda: self._events.put(partial(self._on_exit, rank, process.wait())),
            daemon=True,
        ).start()

    def supervise(self) -> None:
        """Return once every rank has ended."""
        self._output.start()
        while self._running:
            due, action = self._timer or (math.inf, None)
            wait = due - time.monotonic()
            if action and wait <= 0:
                self._timer = None
                action()
                continue
            with contextlib.suppress(queue.Empty):
                self._events.get(timeout=min(wait, _WAKE_SECONDS))()
        self.processes.signal(signal.SIGTERM)
        self._output.wait(_LEFTOVER_SECONDS)

    def report(self) -> int:
        """Write the last of the output, then what went wrong, and return the exit code."""
        self._output.finish()
        while not self._events.empty():
            self._events.get()()
        with contextlib.suppress(OSError):
            for note in self._notes:
                click.echo(f"aiocoll: {note}", err=True)
        return self._exit_code

    def _on_exit(self, rank: int, status: int) -> None:
        del self._running[rank]
        if status == 0:
            return
        self._exit_code = self._exit_code or (status if status > 0 else 128 - status)
        if not self._stopping:
            # A failing rank closes its group on the way out, so a peer's uncaught PeerLostError,
            # code 1, can end the peer first.
            if self._exit_code == 1 and status > 1:
                self._exit_code = status
            self._notes.append(f"rank {rank} {describe_exit(status)}")
            self._timer = self._timer or (time.monotonic() + _SETTLE_SECONDS, self._stop)

    def _on_lost_output(self, error: OSError) -> None:
        # A reader that has had enough, such as head, ends a pipeline quietly.
        reader_left = isinstance(error, BrokenPipeError)
        self._exit_code = self._exit_code or (128 + signal.SIGPIPE if reader_left else 1)
        if not reader_left:
            self._notes.append(f"cannot write the ranks' output: {error}")
        if not self._stopping:
            self._stop()

    def _on_stop_signal(self, number: int) -> None:
        if number != signal.SIGINT:
            self._stop(number)
        elif self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            self._stop(number)
        elif time.monotonic() - self._interrupted_at > _ECHO_SECONDS:
            self._kill()

    def _on_suspend(self, number: int) -> None:
        self.processes.signal(number)
        os.kill(os.getpid(), signal.SIGSTOP)
        self.processes.signal(signal.SIGCONT)

    def _stop(self, number: int = signal.SIGTERM) -> None:
        self.processes.signal(number)
        if not self._stopping:
            self._stopping = True
            self._timer = (time.monotonic() + self._grace, self._kill)

    def _kill(self) -> None:
        self._timer = None
        self._notes += [f"rank {rank} did not stop, and was killed" for rank in self._running]
        self.processes.signal(signal.SIGKILL)

    def _signal_ranks(self, number: int) -> None:
        for process in self._running.values():
            process.send_signal(number)
