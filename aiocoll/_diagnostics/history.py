"""A rank's recent operations and their latencies, as native/python/history.hpp keeps them."""

import struct
from collections.abc import Iterator
from time import monotonic_ns
from typing import NamedTuple, Protocol

from aiocoll import _native

_SPAN = struct.Struct("QQHHiII")
_MOST_CHARACTERS = 200


class Span(NamedTuple):
    """One operation. Its times are those of `time.monotonic_ns`."""

    began_ns: int
    ended_ns: int
    kind: str
    outcome: str
    """``"ok"``, ``"pending"``, or the name of its error."""
    peer: int | None
    key: bytes
    signature: str


class Histogram(NamedTuple):
    """How long the operations of one kind took, from the call to the end."""

    counts: dict[float, int]
    """By each bucket's upper bound, in seconds. The last is infinite."""
    seconds: float


class Recorded(Protocol):
    """An operation that Python sees through."""

    _began_ns: int
    _kind: str
    _key: bytes
    _peer: int | None
    _signature: str


def record(native: _native.Endpoint, operation: Recorded, outcome: str) -> None:
    """Add an operation that has just ended, unless it has been added."""
    if not operation._began_ns:
        return
    signature = operation._signature[:_MOST_CHARACTERS].encode(errors="replace")
    # With no call in between, during which a trace would find it neither pending nor ended.
    began_ns, operation._began_ns = operation._began_ns, 0
    if began_ns:
        native.record(
            operation._kind, operation._key, operation._peer, signature, began_ns, outcome
        )


def recent(native: _native.Endpoint) -> Iterator[Span]:
    """The operations as of this call, which only copies them. Iterating does the slow part."""
    # Those that end before they are read show as they were now.
    return _spans(*native.history(), monotonic_ns())


def latencies(native: _native.Endpoint) -> dict[str, Histogram]:
    """For each kind of operation of which one has ended."""
    bounds, names, histograms = native.latencies()
    return {
        name: Histogram(dict(zip([*bounds, float("inf")], counts, strict=True)), seconds)
        for name, (counts, seconds) in zip(names, histograms, strict=True)
        if any(counts)
    }


def _spans(
    names: tuple[str, ...],
    ended: bytes,
    untaken: bytes,
    pending: list[Recorded],
    began: list[int],
    now: int,
) -> Iterator[Span]:
    yield from _unpack(names, ended)
    rest = list(_unpack(names, untaken))
    for each, began_ns in zip(pending, began, strict=True):
        if began_ns:
            call = each._signature[:_MOST_CHARACTERS]
            rest.append(Span(began_ns, now, each._kind, "pending", each._peer, each._key, call))
    yield from sorted(rest, key=lambda span: span.began_ns)


def _unpack(names: tuple[str, ...], data: bytes) -> Iterator[Span]:
    at = 0
    while at < len(data):
        began_ns, ended_ns, kind, outcome, peer, *lengths = _SPAN.unpack_from(data, at)
        key_end = at + _SPAN.size + lengths[0]
        key, at = data[at + _SPAN.size : key_end], key_end + lengths[1]
        call = data[key_end:at].decode(errors="ignore")
        peer = None if peer < 0 else peer
        yield Span(began_ns, ended_ns, names[kind], names[outcome], peer, key, call)
