"""Reads and writes the records by which Gloo's ranks find each other in a store.

A record holds the address of a rank's listener, and for each peer a sequence number, which that
peer sends first on its connection. A device counts them up, so one number tells all the others.
"""

import struct

from msgspec import Struct

UNUSABLE = bytes(16)
"""A record that both transports parse, and then refuse for the size of its address."""

_SOCKADDR = 128
_TCP_ADDRESS, _UV_ADDRESS = struct.Struct(f"{_SOCKADDR}sq"), struct.Struct(f"{_SOCKADDR}si4x")
_NUMBER = struct.Struct("q")


class Address(Struct, frozen=True, array_like=True):
    """What a rank tells the others. Its size does not depend on the group's."""

    layout: str
    host: bytes
    sockaddr: bytes
    first: int
    """The next sequence number of the rank's device."""

    def number(self, rank: int, peer: int) -> bytes:
        """What ``peer`` sends first when it connects to ``rank``, whose address this is."""
        if self.layout == "uv":  # It has no number for itself.
            return struct.pack("i", self.first + peer - (peer > rank))
        return _NUMBER.pack(self.first + peer)

    def entries(self, rank: int, reader: int, size: int) -> dict[str, bytes]:
        """What ``rank`` would put in the store, as far as ``reader`` looks at it."""
        if self.layout == "uv":
            address = (self.sockaddr + self.number(rank, reader)).ljust(_UV_ADDRESS.size, b"\0")
            return {f"0/rank_{rank}": self.host, f"0/{rank}": address * (size - 1)}
        numbers = self.number(rank, reader) * size if self.layout == "tcp" else b""
        return {f"0/{rank}": _tcp_head(self.host, self.sockaddr) + numbers}


def parse(record: bytes) -> Address:
    """Read the record of rank 0 in a group of two. Raises ValueError for an unknown layout."""
    if len(record) == _UV_ADDRESS.size:
        sockaddr, number = _UV_ADDRESS.unpack(record)
        return Address("uv", b"", sockaddr, number + 1)
    if len(record) > _NUMBER.size:
        host = record[_NUMBER.size :][: _NUMBER.unpack_from(record)[0]]
        sockaddr = record[2 * _NUMBER.size + len(host) :][:_SOCKADDR]
        head = _tcp_head(host, sockaddr)
        if record == head:
            return Address("tcp with GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER", host, sockaddr, 0)
        (last,) = _NUMBER.unpack(record[-_NUMBER.size :])
        if last > 0 and record == head + _NUMBER.pack(last - 1) + _NUMBER.pack(last):
            return Address("tcp", host, sockaddr, last + 1)
    raise ValueError(f"a record of {len(record)} bytes is neither Gloo's tcp nor its uv layout")


def _tcp_head(host: bytes, sockaddr: bytes) -> bytes:
    address = _TCP_ADDRESS.pack(sockaddr, -1)
    return _NUMBER.pack(len(host)) + host + _NUMBER.pack(len(address)) + address
