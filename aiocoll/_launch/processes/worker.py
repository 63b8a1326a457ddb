"""A pool's process: it runs the calls that its parent sends, and says where it is when asked."""

import asyncio
import faulthandler
import gc
import importlib
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from types import FrameType
from typing import Any

from aiocoll._core.locks import interrupt_safe_lock
from aiocoll._launch.processes.outcome import RankOutcome, is_consequence
from aiocoll._launch.processes.pickling import pack, unpack

# Dumps the threads of a process that cannot answer, because native code holds the GIL.
DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)

_parent: Connection
_sending, _pid = interrupt_safe_lock(), os.getpid()


def main() -> None:
    global _parent
    folder, rank = sys.argv.pop(1), int(sys.argv.pop(1))
    dump = os.open(f"{folder}/stacks.{_pid}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    faulthandler.enable(dump)
    faulthandler.register(DUMP_SIGNAL, dump)
    _parent = Client(f"{folder}/pool")
    _tell((rank, _pid))
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls,), name="aiocoll-pool", daemon=True).start()
    while call := calls.get():
        outcome = _run(*call)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        _tell(outcome)


def announce(step: str) -> None:
    """In a call: say what comes next, which starts its timeout afresh."""
    _tell(RankOutcome("running", step=step))


def _tell(message: object) -> None:
    if os.getpid() != _pid:  # a fork that ran on past the function's end
        os._exit(0)
    with _sending:
        _parent.send(message)


def _listen(calls: queue.SimpleQueue[Any]) -> None:
    with suppress(EOFError, OSError):
        while True:
            if (message := _parent.recv()) == "stacks":
                _tell(RankOutcome("stopped", where="\n".join(_stacks())))
            else:
                calls.put(message)
    os._exit(1)  # The parent has gone, and a launcher may have put this out of the guard's reach.


def _run(
    function: bytes, rank: int, variables: dict[str, Any] | None, path: list[str], folder: str
) -> RankOutcome:
    try:
        if variables is not None:
            variables = {name: value for name, value in variables.items() if value is not None}
            for name in os.environ.keys() - variables.keys():
                del os.environ[name]
            os.environ.update(variables)
            sys.path[:] = path
            os.chdir(folder)
            importlib.invalidate_caches()
        return RankOutcome("returned", pack(unpack(function, "The function")(rank), "The result"))
    except BaseException as error:
        outcome = RankOutcome(
            "raised", where=traceback.format_exc(), consequence=is_consequence(error)
        )
        with suppress(TypeError):
            outcome.value = pack(error, "The exception")
        return outcome


def _stacks() -> Iterator[str]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in reversed(sys._current_frames().items()):
        if ident != threading.get_ident():
            yield f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
    # Only the collector knows the tasks of every loop.
    trio_task = getattr(sys.modules.get("trio.lowlevel"), "Task", None)
    for each in gc.get_objects():
        if issubclass(type(each), asyncio.Task):
            name, coroutine = each.get_name(), each.get_coro()
        elif type(each) is trio_task:
            name, coroutine = each.name, each.coro
        else:
            continue
        if stack := traceback.StackSummary.extract(_awaiting(coroutine)):
            yield f"Task {name}:\n{''.join(stack.format())}"


def _awaiting(step: Any) -> Iterator[tuple[FrameType, int]]:
    while frame := getattr(step, "cr_frame", None) or getattr(step, "gi_frame", None):
        yield frame, frame.f_lineno
        step = getattr(step, "cr_await", None) or getattr(step, "gi_yieldfrom", None)
