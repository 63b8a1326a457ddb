"""Wakes the threads that still wait for Gloo once its connections have closed.

Gloo then fails the transfers that have not begun, but forgets one that is half way. Its C++ and
torch's have methods that end such a wait, which Python lacks. What is not recognised is left alone.
"""

import ctypes
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_WORKS = ("4c10d16ProcessGroupGloo8SendWork", "4c10d16ProcessGroupGloo8RecvWork")
# Its first words are its virtual table, its memory, a size and its group's context.
_BUFFER = "4gloo9transport3tcp13UnboundBuffer"
_FAIL_BUFFER = f"_ZN{_BUFFER}15signalExceptionENSt15__exception_ptr13exception_ptrE"
_WORD = ctypes.sizeof(ctypes.c_void_p)
_UNREADABLE = OSError, OverflowError, TypeError, ValueError, IndexError


def _table(name: str) -> int:
    """What the objects of a class have as their first word."""
    return ctypes.addressof(ctypes.c_char.in_dll(_library, f"_ZTVN{name}E")) + 2 * _WORD


_aborts: dict[int | None, Any] = {}
with suppress(StopIteration, OSError, ValueError, AttributeError):
    _library = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"))))
    _aborts = {_table(name): _library[f"_ZN{name}5abortEv"] for name in _WORKS}


def _address(work: dist.Work) -> int:
    """That of a message's C++ object, or else 0."""
    # pybind11 puts the object's address after the header, and then the smart pointer to it.
    address, holder = (ctypes.c_void_p * 2).from_address(id(work) + object.__basicsize__)
    if address and address == holder and ctypes.c_void_p.from_address(address).value in _aborts:
        return address
    return 0


def _read(address: int, words: int) -> list[int]:
    """Through the kernel, so that a wrong address raises."""
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        memory.seek(address)
        return memoryview(memory.read(words * _WORD)).cast("P").tolist()


def wake_message(work: dist.Work) -> None:
    """Make ``work.wait()`` return False, now or later."""
    if address := _address(work):
        _aborts[ctypes.c_void_p.from_address(address).value](ctypes.c_void_p(address))


def context_of(receive: dist.Work, target: int) -> int:
    """The address of the Gloo context that receives into the memory at ``target``, or else 0."""
    with suppress(*_UNREADABLE):
        for pointer in _read(_address(receive), 64):
            with suppress(*_UNREADABLE):
                table, memory, _, context = _read(pointer, 4)
                if memory == target and table == _table(_BUFFER):
                    return context
    return 0


def wake_collectives(context: int | None) -> None:
    """Fail the collectives that Gloo's threads sleep in, if they are of that context.

    Their buffers are private, but such a thread sleeps on a word near the start of one.
    """
    for thread in Path("/proc/self/task").glob("*") if context else ():
        with suppress(*_UNREADABLE, AttributeError):
            if (thread / "comm").read_text() == "pt_gloo_runloop\n":
                start = (int((thread / "syscall").read_text().split()[1], 16) // _WORD - 24) * _WORD
                words = _read(start, 24)
                at = words.index(_table(_BUFFER))
                if words[at + 3] == context:
                    _library[_FAIL_BUFFER](ctypes.c_void_p(start + at * _WORD), _new_exception())


def _new_exception() -> Any:
    """A ``std::exception_ptr`` to a ``std::runtime_error``, as an argument."""
    allocate = _library["__cxa_allocate_exception"]
    allocate.restype = ctypes.c_void_p
    error, pointer = ctypes.c_void_p(allocate(2 * _WORD)), ctypes.byref(ctypes.c_void_p())
    _library["_ZNSt13runtime_errorC1EPKc"](error, b"Gloo was closed in mid-transfer")
    kind, destructor = _library["_ZTISt13runtime_error"], _library["_ZNSt13runtime_errorD1Ev"]
    _library["__cxa_init_primary_exception"](error, kind, destructor)
    _library["_ZNSt15__exception_ptr13exception_ptrC1EPv"](pointer, error)
    return pointer
