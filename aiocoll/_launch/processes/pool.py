"""Fresh Python processes that run one function after another, and never outlive their parent."""

import contextlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from typing import Any

from aiocoll._launch.processes.child import Child, Output
from aiocoll._launch.processes.outcome import Outcome
from aiocoll._launch.processes.pickling import pack, unpack
from aiocoll._launch.processes.start import GuardedProcesses
from aiocoll._launch.processes.worker import DUMP_SIGNAL

# After one rank has failed, the others get this long to tell their side.
GRACE_SECONDS = 1.0
# Starting Python takes long on a busy machine, whatever a call's limit is.
_START_SECONDS = 120
_STACKS_SECONDS = 2.0
_DUMP_SECONDS = 0.3
_EXIT_SECONDS = 5.0
# How soon an interruption is seen, or a death whose connection a forked child keeps open.
_WAKE_SECONDS = 0.1


class Pool:
    """Reusable processes, one for each rank. One thread at a time may use it, `interrupt` apart.

    `defaults` are variables that its processes have from their start, unless this one sets them.
    `folder` is private, can hold sockets, and goes with the pool.
    """

    def __init__(self, defaults: Mapping[str, str] | None = None) -> None:
        self._defaults = dict(defaults or {})
        self._children: dict[int, Child] = {}
        self._interrupted = False
        self._processes = GuardedProcesses()
        self.folder = self._processes.folder

    def run(
        self,
        function: Callable[..., object],
        args_for_each_rank: Sequence[Sequence[object]],
        *,
        env_for_each_rank: Sequence[Mapping[str, str | None]] | None = None,
        timeout: float | None = None,
        capture: bool = False,
        grace: float = GRACE_SECONDS,
    ) -> list[Outcome]:
        """Call `function(*args)` on a process for each rank; an async one runs under asyncio.

        The call has this process's present path, directory and variables, but for those in
        `env_for_each_rank`, where None unsets. `timeout` counts from when the processes are up.
        Without `capture`, their output goes to `sys.stdout` and `sys.stderr`.
        Raises TypeError if the function or an argument cannot be pickled.
        """
        if self._processes.closed:
            raise RuntimeError("The pool is closed.")
        packed = pack(function, "The function, or something that it refers to,")
        common = self._defaults | dict(os.environ)
        calls = []
        for rank, args in enumerate(args_for_each_rank):
            changed = {**common, **(env_for_each_rank[rank] if env_for_each_rank else {})}
            variables = {name: value for name, value in changed.items() if value is not None}
            calls.append((packed, pack(args, "An argument"), variables, sys.path, os.getcwd()))
        try:
            children = self._start(len(calls), common, capture)
            ended = self._call(children, calls, math.inf if timeout is None else timeout, grace)
        except BaseException:
            self._discard()
            raise
        for order, (rank, outcome) in enumerate(ended.items()):
            outcome.order = order
            outcome.stdout, outcome.stderr = (each.take() for each in children[rank].outputs)
            if outcome.kind in ("died", "stopped"):
                self._children.pop(rank).close()
        return [ended[rank] for rank in range(len(calls))]

    def interrupt(self) -> None:
        """From any thread: `run` kills the processes and raises InterruptedError, from now on."""
        self._interrupted = True

    def close(self) -> None:
        """Let the processes exit, then kill what is left, their descendants too."""
        if self._processes.closed:
            return
        try:
            children = list(self._children.values())
            for child in children:
                child.send(None)
            end = time.monotonic() + _EXIT_SECONDS
            while time.monotonic() < end and not self._interrupted:
                if all(child.process.poll() is not None for child in children):
                    break
                self._read_output([], 0.01)
        finally:
            self._processes.close()
            self._discard()

    def _discard(self) -> None:
        for child in self._children.values():
            child.process.kill()  # all at once, before any reports the loss of another
        while self._children:
            self._children.popitem()[1].close()

    def _start(self, count: int, variables: Mapping[str, str], capture: bool) -> dict[int, Child]:
        for rank in range(count):
            if rank in self._children and self._children[rank].process.poll() is not None:
                self._children.pop(rank).close()
            if rank not in self._children:
                self._children[rank] = Child(self._processes, variables)
            for output in self._children[rank].outputs:
                output.tag = None if capture else f"[{rank}] "
        children = {rank: self._children[rank] for rank in range(count)}
        starting = {rank: child for rank, child in children.items() if not child.ready}
        end = time.monotonic() + _START_SECONDS
        while starting:
            if (heard := self._hear(starting, end)) is None:
                raise RuntimeError(f"Ranks {list(starting)} did not start in {_START_SECONDS} s.")
            child = starting.pop(heard.rank)
            if heard.kind == "died":
                said = child.outputs[1].take()
                raise RuntimeError(f"While starting, {heard.describe()}\n{said}".rstrip())
            child.ready = True
        return children

    def _call(
        self, children: dict[int, Child], calls: Sequence[object], timeout: float, grace: float
    ) -> dict[int, Outcome]:
        """The outcomes, in the order in which they came."""
        for rank, child in children.items():
            child.send(calls[rank])
        busy, ended = dict(children), dict[int, Outcome]()
        end = deadline = time.monotonic() + timeout
        while busy and (heard := self._hear(busy, end)):
            del busy[heard.rank]
            ended[heard.rank] = heard
            if heard.kind != "returned":
                # The rank that is the cause may still be cleaning up.
                end = min(end, time.monotonic() + grace * (5 if heard.consequence else 1))
        for rank, stacks in self._stop(busy).items():
            ended[rank] = Outcome(rank, "stopped", stacks=stacks, timed_out=end == deadline)
        return ended

    def _stop(self, busy: dict[int, Child]) -> dict[int, str]:
        """Kill them, but only once all have said where they are: a death wakes the others."""
        silent, stacks = dict(busy), dict[int, str]()
        for child in busy.values():
            child.send("stacks")
        end = time.monotonic() + _STACKS_SECONDS
        while silent and (heard := self._hear(silent, end)):
            del silent[heard.rank]
            stacks[heard.rank] = heard.stacks or heard.describe()
        if silent:
            for child in silent.values():
                child.process.send_signal(DUMP_SIGNAL)
            time.sleep(_DUMP_SECONDS)
        for child in busy.values():
            child.process.kill()
        for child in busy.values():
            child.process.wait()
        return {
            rank: stacks.get(rank) or child.dumped() or "(no stack: the process was frozen)"
            for rank, child in busy.items()
        }

    def _hear(self, children: dict[int, Child], end: float) -> Outcome | None:
        """The next message or death among `children`, or None at the time `end`."""
        connections = [child.connection for child in children.values()]
        while not self._interrupted:
            left = end - time.monotonic()
            self._read_output(connections, max(0, min(left, _WAKE_SECONDS)))
            for rank, child in children.items():
                if child.process.poll() is not None or child.connection.poll():
                    return _receive(rank, child)
            if left <= 0:
                return None
        raise InterruptedError("The processes were stopped on request.")

    def _read_output(self, also_wake_for: Sequence[Any], timeout: float) -> None:
        outputs: dict[Any, Output] = {
            output.pipe: output
            for child in self._children.values()
            for output in child.outputs
            if not output.pipe.closed
        }
        for ready in wait([*outputs, *also_wake_for], timeout):
            if ready in outputs:
                outputs[ready].read()


def _receive(rank: int, child: Child) -> Outcome:
    message = None
    with contextlib.suppress(EOFError, OSError):
        message = child.connection.recv() if child.connection.poll() else None
    if message is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.process.wait(_EXIT_SECONDS)
        child.kill()
        return Outcome(rank, "died", exit_code=child.process.returncode, stacks=child.dumped())
    kind, fields = message
    if pickled := fields.pop("exception", None):
        with contextlib.suppress(TypeError):
            fields["exception"] = unpack(pickled, "The exception")
    if kind == "returned":
        try:
            fields["value"] = unpack(fields["value"], "The result")
        except TypeError as error:
            return Outcome(rank, "raised", exception=error, traceback=f"TypeError: {error}")
    return Outcome(rank, kind, **fields)
