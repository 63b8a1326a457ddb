"""Runs a command as this host's ranks, passes signals on, and stops all when one fails."""

import asyncio
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

import click

from aiocoll._core.threads import run_alone
from aiocoll._launch.processes import start
from aiocoll._launch.processes.output import Output, Sink

GRACE_SECONDS = 5.0

# After a failure, other ranks get this long to print errors of their own before they are stopped.
_SETTLE_SECONDS = 0.5
# Wrappers such as timeout deliver one interrupt twice, which must not count as insisting.
_ECHO_SECONDS = 0.2
# What the ranks left running gets this long between SIGTERM and SIGKILL.
_LEFTOVER_SECONDS = 1.0
_POLL_SECONDS = 0.1


def launch(
    command: Sequence[str],
    places: Sequence[Mapping[str, str]],
    address: str | None = None,
    grace: float = GRACE_SECONDS,
    tag: bool = True,
) -> int:
    """Run ``command`` with each of the `rank_variables` in ``places``; return the job's exit code.

    With no ``address``, the job meets at one of its own. Without ``tag``, the ranks write straight
    to this process's output.
    """
    if os.name != "posix":
        raise click.ClickException("Starting ranks needs a POSIX system.")
    threads = start.threads_for_each(len(places))
    common = {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1", **os.environ}
    try:
        with asyncio.Runner() as runner, closing(start.GuardedProcesses()) as processes:
            # Others meet at an address that the user chose, and know only the user's token.
            own = start.private_meeting(processes.folder)
            common |= {"AIOCOLL_ADDRESS": address} if address else own
            supervisor = _Supervisor(runner.get_loop(), processes, grace)
            return runner.run(supervisor.run(command, [{**common, **it} for it in places], tag))
    except OSError as error:
        raise click.ClickException(f"Cannot start the ranks: {error}") from error


class _Supervisor:
    """Watches this host's ranks until all have ended.

    Their output is copied on a thread, so a slow reader holds up the ranks but never this.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, processes: start.GuardedProcesses, grace: float
    ) -> None:
        self._loop, self._processes, self._grace = loop, processes, grace
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._broken: set[int] = set()
        self._stopping = False
        self._interrupted_at: float | None = None
        self._exit_code = 0
        self._notes: list[str] = []

    async def run(self, command: Sequence[str], ranks: Sequence[dict[str, str]], tag: bool) -> int:
        stdout, stderr = Sink(partial(self._write, 1)), Sink(partial(self._write, 2))
        output = Output(stdout, stdout if os.path.sameopenfile(1, 2) else stderr)
        pipe = subprocess.PIPE if tag else None
        with self._taking_signals(), closing(self._processes):
            for variables in ranks:
                rank = int(variables["RANK"])
                # Reading the terminal from outside its foreground group would suspend the job.
                stdin = None if rank == 0 and not os.isatty(0) else subprocess.DEVNULL
                self._running[rank] = self._processes.start(
                    command, variables, stdin=stdin, stdout=pipe, stderr=pipe
                )
                output.add(rank, self._running[rank])
            copying = asyncio.wrap_future(run_alone(partial(self._copy, output), "aiocoll-output"))
            await asyncio.gather(*map(self._watch, self._running))
            self._processes.signal(signal.SIGTERM)
            await asyncio.wait([copying], timeout=_LEFTOVER_SECONDS)
        await copying
        with suppress(OSError):
            for note in self._notes:
                click.echo(f"aiocoll: {note}", err=True)
        return self._exit_code

    def _taking_signals(self) -> ExitStack:
        actions: dict[int, Callable[[int], None]] = {
            **dict.fromkeys([signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM], self._stop),
            signal.SIGINT: self._on_interrupt,
            signal.SIGTSTP: self._on_suspend,
            # Not to the whole group: these would kill helper processes that do not expect them.
            **dict.fromkeys([signal.SIGUSR1, signal.SIGUSR2], self._signal_ranks),
        }
        restore = ExitStack()
        for number, action in actions.items():
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                self._loop.add_signal_handler(number, action, number)
                restore.callback(self._loop.remove_signal_handler, number)
        return restore

    def _copy(self, output: Output) -> None:
        while output.open_pipes() and not self._processes.closed:
            output.copy(_POLL_SECONDS)
        output.close()

    def _write(self, fd: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest and fd not in self._broken:
            try:
                rest = rest[os.write(fd, rest) :]
            except BlockingIOError:
                select.select([], [fd], [])
            except OSError as error:
                self._broken.add(fd)
                self._loop.call_soon_threadsafe(self._on_lost_output, error)

    async def _watch(self, rank: int) -> None:
        status = await asyncio.wrap_future(run_alone(self._running[rank].wait, "aiocoll-rank"))
        del self._running[rank]
        self._exit_code = self._exit_code or (status if status >= 0 else 128 - status)
        if status and not self._stopping:
            # A failing rank closes its group on the way out, so a peer's uncaught PeerLostError,
            # code 1, can end the peer first.
            if self._exit_code == 1 and status > 1:
                self._exit_code = status
            self._notes.append(f"rank {rank} {start.describe_exit(status)}")
            self._loop.call_later(_SETTLE_SECONDS, self._stop_once)

    def _on_lost_output(self, error: OSError) -> None:
        # A reader that has had enough, such as head, ends a pipeline quietly.
        reader_left = isinstance(error, BrokenPipeError)
        self._exit_code = self._exit_code or (128 + signal.SIGPIPE if reader_left else 1)
        if not reader_left:
            self._notes.append(f"cannot write the ranks' output: {error}")
        self._stop_once()

    def _on_interrupt(self, number: int) -> None:
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            self._stop(number)
        elif time.monotonic() - self._interrupted_at > _ECHO_SECONDS:
            self._kill()

    def _on_suspend(self, number: int) -> None:
        self._processes.signal(number)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._processes.signal(signal.SIGCONT)

    def _stop_once(self) -> None:
        if not self._stopping:
            self._stop(signal.SIGTERM)

    def _stop(self, number: int) -> None:
        self._processes.signal(number)
        if not self._stopping:
            self._stopping = True
            self._loop.call_later(self._grace, self._kill)

    def _kill(self) -> None:
        self._notes += [f"rank {rank} did not stop, and was killed" for rank in self._running]
        self._processes.signal(signal.SIGKILL)

    def _signal_ranks(self, number: int) -> None:
        for process in self._running.values():
            process.send_signal(number)
