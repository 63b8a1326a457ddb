"""What a backend is asked to do, and how it says that it ended."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from aiocoll._core.outcomes import DONE, Outcome


class Buffer(Struct, frozen=True, eq=False, gc=False):
    """Contiguous memory. ``dtype`` names the elements as NumPy and torch do.

    On the host, ``array`` is a one-dimensional NumPy array that shares the memory; for a dtype
    that NumPy lacks, such as ``"bfloat16"``, it holds raw bits. On a GPU it is opaque.
    """

    array: Any
    """The memory, which stays valid while this is held."""
    dtype: str
    """Such as ``"float32"``."""

    @property
    def device(self) -> str:
        """The device type: ``"cpu"`` or ``"cuda"``."""
        return "cpu" if isinstance(self.array, np.ndarray) else "cuda"

    @property
    def address(self) -> int:
        """The pointer to its first byte, on the host or on the GPU."""
        array = self.array
        return int(array.ctypes.data if isinstance(array, np.ndarray) else array.address)

    @property
    def nbytes(self) -> int:
        """Its size in bytes."""
        return int(self.array.nbytes)

    @property
    def count(self) -> int:
        """How many elements it has."""
        return int(self.array.size)


class Finish(Protocol):
    def __call__(self, outcome: Outcome = DONE, /) -> None: ...


class Call(Struct, eq=False):
    """One step of an operation. The backend calls ``finish`` once, from any thread, and does not
    touch the buffers after that: ``finish()`` for success, ``finish(error)`` for failure.

    ==================  =============================  ================================
    ``kind``            ``inputs``                     ``outputs``
    ==================  =============================  ================================
    barrier
    allreduce, reduce   any number, reduced in place
    broadcast           any number, on the root        the same, on the other ranks
    allgather, gather   one                            n blocks (gather: on the root)
    reduce_scatter      n blocks                       one
    alltoall            n blocks                       n blocks
    allgatherv          one                            n buffers of any sizes
    alltoallv           n buffers of any sizes         n buffers of any sizes
    scatter             on the root, n of any sizes    one
    send                any number
    recv                                               any number
    ==================  =============================  ================================

    "n blocks" are of equal size, in one buffer or in n. A backend is always given the form with a
    single buffer. Inputs never overlap outputs, unless it sets `StreamBackend.in_place`. The fields
    after ``peer``, but for ``finish``, are for the core's matcher.
    """

    kind: str
    """What to do: a name from the table above."""
    inputs: Sequence[Buffer] = ()
    """The buffers that it reads, and that a reduction in place also writes."""
    outputs: Sequence[Buffer] = ()
    """The buffers that it writes."""
    op: str = ""
    """In a reduction, how elements combine, such as ``"sum"``."""
    peer: int | None = None
    """The root, the destination or the source. None in a receive means any rank."""
    key: bytes = b""
    """Calls meet those with the same key, in order. For messages it is the tag."""
    signature: str = ""
    """Equal on all ranks if they agree. A receive's must be a prefix of the send's."""
    finish: Finish = lambda outcome=DONE: None
    """Reports its end: ``finish()`` or ``finish(error)``."""
    ordered: bool = False
    """In a barrier, or an allreduce or a send of a few bytes: report the ``sequence`` number.

    A rank's numbers count 0, 1, 2 and so on, with no gaps, over its ordered calls that match and
    its receives that meet an ordered send. They follow one order of all the group's matches. A send
    to oneself takes one number, which its receive reports too.
    """
    encrypted: bool = False
    """Its data must not cross a network in the clear."""
    program: bytes | None = None
    """In an ordered call: what launches it on a GPU, should native code be free to."""
