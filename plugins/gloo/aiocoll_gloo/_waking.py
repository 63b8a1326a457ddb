"""Ends the transfers of a group that closes, and wakes the threads that wait for them.

Gloo's tcp transport fails the transfers that have not begun, but forgets one that is half way, and
its uv transport fails none. Its C++ and torch's have methods that end them, which Python lacks.
"""

import ctypes
import threading
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ._objects import WORD, address_of, library, members, read, table

UNUSED_TAG = 2**31 - 1

_WORKS = ("4c10d16ProcessGroupGloo8SendWork", "4c10d16ProcessGroupGloo8RecvWork")
_ABORTS = {table(name): getattr(library, f"_ZN{name}5abortEv", None) for name in _WORKS}
# A buffer's first words are its virtual table, its memory, a size and its group's context.
_TCP_BUFFER, _UV_BUFFER = "4gloo9transport3tcp13UnboundBuffer", "4gloo9transport2uv13UnboundBuffer"
_FAIL_BUFFER = f"_ZN{_TCP_BUFFER}15signalExceptionENSt15__exception_ptr13exception_ptrE"
_REPLACE_UV_PAIR = "_ZN4gloo9transport2uv7Context10createPairEi"
_THREADS = Path("/proc/self/task")


class Waker:
    """Raises if it could not end a group's messages."""

    def __init__(self, group: Any) -> None:
        target = torch.empty(1)
        receive = group.recv_anysource([target], UNUSED_TAG)  # No other rank hears of it.
        self._tcp, self._uv = (_context(receive, target, b) for b in (_TCP_BUFFER, _UV_BUFFER))
        known = None not in _ABORTS and all(_ABORTS.values()) and _abort_of(receive)
        if not (known and (self._tcp or (self._uv and hasattr(library, _REPLACE_UV_PAIR)))):
            raise RuntimeError(
                f"this build of torch {torch.__version__} gives no way to end a transfer whose "
                "peer is lost. Choose another backend"
            )

    @property
    def can_wake_collectives(self) -> bool:
        with suppress(OSError):
            thread = _THREADS / str(threading.get_native_id())
            visible = (thread / "syscall").read_text().split()[1:]
            return bool(visible and self._tcp) and hasattr(library, _FAIL_BUFFER)
        return False

    def sever(self, group: Any, peers: Iterable[int]) -> None:
        """Close every connection, which Gloo's abort does not."""
        for peer in peers:
            if self._uv:  # Only a pair's destructor lets go of the buffers that it is moving.
                library[_REPLACE_UV_PAIR](ctypes.c_void_p(self._uv), peer)
                continue
            # A receive that times out closes them all. One from a peer that has gone just fails.
            with suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, UNUSED_TAG).wait(timedelta(milliseconds=1))

    def wake_message(self, work: dist.Work) -> None:
        """Make ``work.wait()`` return False, now or later."""
        _abort_of(work)(ctypes.c_void_p(address_of(work)))

    def wake_collectives(self) -> None:
        """Fail the collectives that the group's threads sleep in.

        Their buffers are private, but such a thread sleeps on a word near the start of one.
        """
        for thread in _workers() if self._tcp else ():
            with suppress(OSError, ValueError, IndexError, AttributeError):
                start = (int((thread / "syscall").read_text().split()[1], 16) // WORD - 24) * WORD
                words = read(start, 24) if start > 0 else []
                at = words.index(table(_TCP_BUFFER) or -1)
                if words[at + 3] == self._tcp:
                    library[_FAIL_BUFFER](ctypes.c_void_p(start + at * WORD), _new_exception())


def _workers() -> list[Path]:
    """The threads that may run Gloo's collectives. torch 2.9 does not name them."""
    pythons = {str(thread.native_id) for thread in threading.enumerate()}
    native, named = [each for each in _THREADS.glob("*") if each.name not in pythons], []
    for thread in native:
        with suppress(OSError):
            if (thread / "comm").read_bytes() == b"pt_gloo_runloop\n":
                named.append(thread)
    return named or native


def _abort_of(work: dist.Work) -> Any:
    address = address_of(work)
    return _ABORTS.get(ctypes.c_void_p.from_address(address).value) if address else None


def _context(receive: dist.Work, target: torch.Tensor, kind: str) -> int:
    """The address of the Gloo context that receives into ``target``, or else 0."""
    buffers = (read(buffer, 4) for buffer in members(address_of(receive), kind))
    return next((context for _, memory, _, context in buffers if memory == target.data_ptr()), 0)


def _new_exception() -> Any:
    """A ``std::exception_ptr`` to a ``std::runtime_error``, as an argument."""
    allocate = library["__cxa_allocate_exception"]
    allocate.restype = ctypes.c_void_p
    error, pointer = ctypes.c_void_p(allocate(2 * WORD)), ctypes.byref(ctypes.c_void_p())
    library["_ZNSt13runtime_errorC1EPKc"](error, b"Gloo was closed in mid-transfer")
    kind, destructor = library["_ZTISt13runtime_error"], library["_ZNSt13runtime_errorD1Ev"]
    library["__cxa_init_primary_exception"](error, kind, destructor)
    library["_ZNSt15__exception_ptr13exception_ptrC1EPv"](pointer, error)
    return pointer
