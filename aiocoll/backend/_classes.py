"""The classes that a plugin derives from, and what it is given."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Final

from aiocoll.backend._calls import Call

API_VERSION: Final = 1
"""The version of this interface. A plugin gives the one it was written for as ``api_version``."""


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A rank's CUDA device. Its primary context is current in every call that the core makes."""

    ordinal: int
    """The device's number in this process."""
    uuid: bytes
    """Equal in all processes that use the same device."""
    stream: int
    """The group's own non-blocking stream, as the driver's handle."""


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a backend is opened with: its rank, and the means to find the others."""

    rank: int
    """This rank's number in the group, from 0."""
    world_size: int
    """How many ranks the group has."""
    hosts: Sequence[bytes]
    """For each rank, a value that is equal where ranks can share memory."""
    address: str
    """The IP address of this host that leads to the rendezvous."""
    exchange: Callable[[bytes], list[bytes]]
    """Blocks until every rank has called it, and returns what each gave. For use while opening."""
    gpu: Gpu | None = None
    """Set if it is opened for CUDA arrays. A plugin for both kinds is opened once for each."""
    interrupted: threading.Event = field(default_factory=threading.Event)
    """Set when the opening has failed or been given up, so that waiting for ranks is of no use.

    Where there is a ``gpu``, it is also set when the group has ended or broken.
    """


class _Plugin(ABC):
    api_version: ClassVar[int]
    """The `API_VERSION` that the plugin was written for, as a literal number."""
    priority: ClassVar[int] = 0
    """``backend="auto"`` takes the highest that suits."""
    devices: ClassVar[Collection[str]] = ("cpu",)
    crosses_hosts: ClassVar[bool] = True
    encrypts: ClassVar[bool] = False
    """True if only the group's ranks can read or change what it sends over a network.

    Between hosts whose addresses are not all private, ``backend="auto"`` takes no other.
    """
    survives_killed_ranks: ClassVar[bool] = True
    """False if one rank's death ends the others, as under MPI. ``aiocoll check`` kills none."""

    @classmethod
    def unavailable(cls) -> str | None:
        """Say why the backend cannot run here, and what to install. Every join asks: be quick."""
        return None

    @classmethod
    def describe_interface(cls, context: Context) -> str:
        """Name the way that this rank's data takes, for the error if it does not get through.

        Args:
            context: What the backend was opened with.
        """
        if not cls.crosses_hosts:
            return "this host's memory"
        return f"the interface with address {context.address}"

    def __init__(self, context: Context) -> None:
        """Open the backend. All ranks do so together, each on a thread that may block.

        The core then makes a few calls, and gives the backend up unless their data arrives.

        Args:
            context: This rank's place in the group. It is kept as ``self.context``.
        """
        self.context = context


class _Mover(_Plugin):
    operations: ClassVar[Collection[str]] = ("send", "recv")
    """Those two, and any of allreduce, reduce, broadcast, allgather, gather,
    reduce_scatter and alltoall. A reduce must leave the buffer as it is, except on the root."""
    dtypes: ClassVar[Collection[str]] = ()
    """The dtypes that it can reduce. Data that is only moved arrives as uint8, and complex
    numbers as pairs of floats."""
    reductions: ClassVar[Collection[str]] = ()
    """A `StreamBackend` may add fmin and fmax: a min and max of floats that may drop a NaN."""

    @classmethod
    def reduces(cls, dtype: str, op: str) -> bool:
        """Whether it gets this pair exactly right. The answer must be the same on every rank.

        That means: the same bits on all ranks, 16-bit floats accumulated in float32 (on a GPU they
        may be rounded at each step), a NaN winning min and max, integers wrapping, and bools
        staying 0 or 1.

        Args:
            dtype: Such as ``"float32"``.
            op: Such as ``"sum"``.
        """
        return dtype in cls.dtypes and op in cls.reductions


class Backend(_Mover):
    """An engine that moves large arrays. The core matches calls first, and composes those it lacks.

    A call has at most one input and one output, neither empty, and no key or signature. Inputs
    that are only read may be read-only. The ``peer`` of a send or receive is another rank. The
    k-th send to a rank meets that rank's k-th receive from this one, and is of the same size.

    All calls of the group have one order, and each rank starts its own in that order. So an engine
    may run them one at a time, blocking in each until its peers take part, or may overlap them.

    With ``"cuda"`` among its `devices` it also gets CUDA buffers, once they are ready. Without,
    the core stages CUDA arrays through host memory.
    """

    @abstractmethod
    def start(self, call: Call) -> None:
        """Begin a call, without waiting for other ranks, and have ``call.finish`` called once.

        One thread calls this and `close`. An error, raised or reported, breaks the group.

        Args:
            call: Its ``kind`` is one of `operations`.
        """

    @abstractmethod
    def close(self) -> None:
        """Release everything, even if calls are unfinished or other ranks do not respond.

        It may block. What finished calls have sent must still arrive. The buffers of the other
        calls are kept alive until their ``finish`` is called, so fail those that have stopped.
        """


class StreamBackend(_Mover):
    """An engine that queues its work on the stream of `Context.gpu`.

    Its calls are those of a `Backend`, matched and in one order, but it never calls ``finish``:
    the core watches the stream, and keeps the buffers alive. One thread calls all three methods.
    """

    devices: ClassVar[Collection[str]] = ("cuda",)
    in_place: ClassVar[bool] = False
    """True if the small buffer of an allgather or reduce_scatter may be this rank's block of the
    large one. Otherwise the core copies it."""

    @abstractmethod
    def launch(self, calls: Sequence[Call]) -> None:
        """Queue independent calls as one group, and return once they are on the stream.

        It may wait for other ranks to launch theirs, but must raise soon after
        `Context.interrupted` is set, as must opening. An error breaks the group.

        Args:
            calls: The ``kind`` of each is one of `operations`.
        """

    def status_function(self) -> tuple[int, int, int] | None:
        """Optional, for direct launches: a C function's address, a handle, and a code.

        ``int function(handle, int* status)`` must give that code while a launch is not yet on the
        stream, then 0, and any other on failure. Other threads then call these C functions too, but
        never two at once, nor during `launch`, `check` or `close`.
        """
        return None

    def launch_function(self, call: Call) -> Sequence[int] | None:
        """Optional: a C function's address and up to 8 integers, with which it launches ``call``.

        It returns 0 or the code of `status_function`. Give None unless it does all of the call, and
        without waiting for other ranks. Any thread asks, of any collective with at most one input
        and one output, which may be one that the backend lacks. The answer for an allreduce serves
        for others of its size too, with their addresses in place of the buffer's.

        Args:
            call: The collective to launch.
        """
        return None

    @abstractmethod
    def check(self) -> None:
        """Raise if queued work has failed. Called while it runs, and before it counts as done."""

    @abstractmethod
    def close(self, *, abort: bool) -> None:
        """Release everything.

        Args:
            abort: Whether to end the queued work, whatever the other ranks do.
        """


class SharedMemoryBackend(_Plugin):
    """Names the core's own transfers through shared memory, as shm does. It is never opened."""

    crosses_hosts: ClassVar[bool] = False

    @classmethod
    def unavailable(cls) -> str | None:
        """Say why it cannot run here, which is so anywhere but on Linux. Otherwise None."""
        return None if sys.platform == "linux" else "shared memory is supported on Linux only"
