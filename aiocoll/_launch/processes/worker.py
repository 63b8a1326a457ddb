"""A pool's process: it runs the calls that its parent sends, and says where it is when asked."""

import asyncio
import contextlib
import faulthandler
import gc
import importlib
import inspect
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Iterator
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from aiocoll._core.errors import PeerLostError, WithdrawnError
from aiocoll._launch.processes.pickling import pack, unpack

# Dumps the threads of a process that cannot answer, because native code holds the GIL.
DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)


def main(descriptor: int, dump_descriptor: int) -> None:
    for each in (descriptor, dump_descriptor):
        os.set_inheritable(each, False)
    faulthandler.enable(dump_descriptor)
    faulthandler.register(DUMP_SIGNAL, dump_descriptor)
    parent, sending, pid = Connection(descriptor), threading.Lock(), os.getpid()
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def tell(kind: str, **fields: object) -> None:
        if os.getpid() != pid:  # a fork that ran on past the function's end
            os._exit(0)
        with sending:
            parent.send((kind, fields))

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while (message := parent.recv()) is not None:
                if message == "stacks":
                    tell("stopped", stacks="\n".join(_stacks()))
                else:
                    calls.put(message)
        calls.put(None)

    threading.Thread(target=listen, name="aiocoll-pool", daemon=True).start()
    tell("ready")
    while (call := calls.get()) is not None:
        kind, fields = _run(*call)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        tell(kind, **fields)


def _run(
    function: bytes, args: bytes, environment: dict[str, str], path: list[str], folder: str
) -> tuple[str, dict[str, object]]:
    try:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        sys.path[:] = path
        os.chdir(folder)
        importlib.invalidate_caches()
        value = unpack(function, "The function")(*unpack(args, "An argument"))
        if inspect.isawaitable(value):
            value = asyncio.run(awaited(value))
        return "returned", {"value": pack(value, "The result")}
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_next and _is_plumbing(frames.tb_frame):
            frames = frames.tb_next
        fields: dict[str, object] = {
            "traceback": "".join(traceback.format_exception(type(error), error, frames)),
            "consequence": is_consequence(error),
        }
        with contextlib.suppress(TypeError):
            fields["exception"] = pack(error, "The exception")
        return "raised", fields


async def awaited(awaitable: Awaitable[object]) -> object:
    return await awaitable


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_globals.get("__package__") in (__package__, "asyncio")


def is_consequence(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_consequence, error.exceptions))
    return any(
        isinstance(each, PeerLostError | WithdrawnError) and not isinstance(each, TimeoutError)
        for each in (error, error.__cause__)
    )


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
