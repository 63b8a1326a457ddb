"""What plans are made of: local work, and stand-ins for arrays that a backend cannot use."""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from msgspec import Struct

from aiocoll import _native
from aiocoll._arrays.adapter import Array
from aiocoll._arrays.binding import Binding
from aiocoll._core.future import Future
from aiocoll.backend import Buffer, Call

T = TypeVar("T")

Step: TypeAlias = Call | Callable[[], object] | Future[None]
"""A call for the log, work for another thread, or earlier operations to wait for."""
Plan: TypeAlias = Generator[Step, Any, T]

# Strided copies cost by the element. This many take well under a millisecond.
_INLINE_ELEMENTS = 32_768


class RankInfo(Struct, frozen=True):
    """A rank's place in its group."""

    rank: int
    size: int
    gpu: Binding
    native: _native.Endpoint


class Disagreement(Exception):
    """Raised alike on every rank, by a plan that compares calls for itself."""

    def __init__(self, calls: Sequence[str], difference: str) -> None:
        self.calls = tuple(enumerate(calls))
        self.difference = difference


class Refused(Exception):
    """A local step has failed with ``error``, so the plan's call with that key will not be made."""

    def __init__(self, key: bytes, error: Exception) -> None:
        self.key, self.error = key, error


def copy(pairs: Sequence[tuple[Array, Array]]) -> Plan[None]:
    """Assign the second of each pair to the first."""

    def work() -> None:
        for target, source in pairs:
            target.assign(source)

    if sum(target.data.size for target, _ in pairs) > _INLINE_ELEMENTS:
        yield work
    else:
        work()


class Staged:
    """The buffers for some arrays: their own memory if a backend can use it, else a stand-in."""

    __slots__ = ("buffers", "stand_ins")

    def __init__(
        self, arrays: Iterable[Array], apart_from: Sequence[Array], blank: Callable[[Array], Array]
    ) -> None:
        self.stand_ins: list[tuple[Array, Array]] = []
        self.buffers: list[Buffer] = []
        for array in arrays:
            if array.plain and not (apart_from and _touches(array, apart_from)):
                self.buffers.append(array.buffer())
            else:
                stand_in = blank(array)
                self.stand_ins.append((array, stand_in))
                self.buffers.append(stand_in.buffer())

    def to_pack(self) -> list[tuple[Array, Array]]:
        return [(stand_in, array) for array, stand_in in self.stand_ins]

    def load(self) -> Iterable[Any]:
        return copy(self.to_pack()) if self.stand_ins else ()

    def store(self) -> Iterable[Any]:
        return copy(self.stand_ins) if self.stand_ins else ()


NOTHING = Staged((), (), Array.blank)


def _touches(array: Array, others: Sequence[Array]) -> bool:
    return any(np.may_share_memory(array.layout, other.layout) for other in others)


def share_of(array: Array, size: int) -> tuple[int, ...]:
    """The shape of one rank's part of dimension 0."""
    if not array.shape or array.shape[0] % size:
        raise ValueError(f"t is {array}, whose dimension 0 does not divide among {size} ranks")
    return (array.shape[0] // size, *array.shape[1:])
