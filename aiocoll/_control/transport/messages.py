"""What goes over the control sockets: a fixed header, then one MessagePack value."""

from collections.abc import Iterable
from typing import Annotated, Self

import msgspec
import numpy as np
import numpy.typing as npt

from aiocoll._core.limits import MAX_NAME_BYTES, MAX_RANKS

VERSION = 3
# Every version keeps this header, so that any two can tell that they differ.
_MAGIC = b"aiocoll"
HEADER = _MAGIC + bytes([VERSION])

Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]
# What has an item for each rank is a tuple, which the garbage collector visits only once.
Ports = tuple[Port, ...]
# An exchange's tag, and how many times that tag had been used before.
Key = tuple[str, int]
# What a rank's keys follow from. It is empty with a token, and where nothing is encrypted.
Secret = Annotated[bytes, msgspec.Meta(max_length=64)]
_PLACE = np.dtype("<u2")


class ProtocolError(Exception):
    """The bytes are not a message."""


class VersionError(ProtocolError):
    """The bytes are a message of another protocol version."""

    def __init__(self, version: int) -> None:
        super().__init__(f"protocol version {version}, not {VERSION}")
        self.version = version


class Column(msgspec.Struct, array_like=True):
    """One value a rank, with each distinct value stored once.

    Every rank reads all of it, so the index is packed: there is no object for each rank to decode,
    check and have the garbage collector visit.
    """

    values: list[bytes]
    packed_index: Annotated[bytes, msgspec.Meta(max_length=MAX_RANKS * _PLACE.itemsize)]

    def __post_init__(self) -> None:
        if self.packed_index and self.index.max() >= len(self.values):
            raise ValueError("an index is out of range")

    @classmethod
    def pack(cls, items: Iterable[bytes]) -> Self:
        places: dict[bytes, int] = {}
        index = [places.setdefault(item, len(places)) for item in items]
        return cls(list(places), np.array(index, _PLACE).tobytes())

    @property
    def index(self) -> npt.NDArray[np.uint16]:
        """For each rank, the place of its value."""
        return np.frombuffer(self.packed_index, _PLACE)

    def of(self, rank: int) -> bytes:
        return self.values[int(self.index[rank])]

    def unpack(self) -> list[bytes]:
        values: list[bytes] = np.array(self.values, object)[self.index].tolist()
        return values


class _Message(msgspec.Struct, array_like=True, tag=True):
    """The base of all messages, which are tagged with their class's name."""


# Between a joining rank and the rendezvous.


class Claim(_Message):
    """Asks for a rank's place in the next generation of a group."""

    name: str
    rank: Rank
    world_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
    ip: Annotated[bytes, msgspec.Meta(max_length=64)]
    port: Port
    host: Annotated[bytes, msgspec.Meta(max_length=64)]
    offer: bytes
    secret: Secret = b""
    job: Annotated[str, msgspec.Meta(max_length=64)] = ""


class Withdraw(_Message):
    """Gives a claim up. Answered with ``Released``."""

    timed_out: bool


class Waiting(_Message):
    """The claim stands. Sent again, with ``missing``, when another rank runs out of time."""

    missing: list[Rank]


class Released(_Message):
    """The rendezvous no longer holds the claim or the reservation."""

    missing: list[Rank]


class Refused(_Message):
    """The rendezvous will not take the claim."""

    reason: str


class Roster(_Message):
    """A formed group: where each rank listens, and what it brought."""

    id: str
    ips: Column
    ports: Ports
    hosts: Column
    offers: Column
    secrets: Column

    def __post_init__(self) -> None:
        columns = (self.ips, self.hosts, self.offers, self.secrets)
        if any(len(column.index) != len(self.ports) for column in columns):
            raise ValueError("the columns differ in length")


# Between the rendezvous and a running group, or a process that wants to join one.


class Apply(_Message):
    """Asks to be admitted. ``waited`` keeps the place of a process that has to ask again."""

    name: Annotated[str, msgspec.Meta(max_length=MAX_NAME_BYTES)]
    ip: Annotated[bytes, msgspec.Meta(max_length=64)]
    port: Port
    host: Annotated[bytes, msgspec.Meta(max_length=64)]
    offer: bytes
    waited: Annotated[float, msgspec.Meta(ge=0)]
    secret: Secret = b""


class Watch(_Message):
    """Asks for ``Joiners`` now and at each change, until ``count``, if any, can be reserved."""

    name: str
    count: Rank


class Joiners(_Message):
    """How many newcomers wait."""

    count: int


class Recruits(_Message):
    """These are reserved until the sender of ``Watch`` admits them or hangs up."""

    joiners: list[Apply]
    outward: str = ""  # The address by which any of them, or the group, reached its host.


class Admit(_Message):
    """The grown group. ``parents`` are the old ranks, which come first in it."""

    roster: Roster
    parents: list[Rank]


class Admission(_Message):
    """Gives a newcomer its group and its rank."""

    roster: Roster
    parents: list[Rank]
    rank: Rank

    def __post_init__(self) -> None:
        if not len(self.parents) <= self.rank < len(self.roster.ports):
            raise ValueError("the rank is not a newcomer's")


class Register(_Message):
    """Lists a group as live, for as long as the connection lasts."""

    name: str
    id: str
    ips: Column
    ports: Ports
    secrets: Column
    gone: dict[Rank, bool]

    def __post_init__(self) -> None:
        if not len(self.ips.index) == len(self.secrets.index) == len(self.ports):
            raise ValueError("the columns differ in length")


# From ``aiocoll status``.


class StatusQuery(_Message):
    """Asks the rendezvous for an ``Overview``."""


class Overview(_Message):
    """The groups and the newcomers that a rendezvous knows."""

    forming: list[tuple[str, int, list[Rank]]]  # Name, size, and the ranks that it lacks.
    live: list[Register]
    joiners: dict[str, int]


class Query(_Message):
    """Asks a rank for a ``Report``."""

    group_id: str
    callee: Rank


class Report(_Message):
    """What one rank waits for, and which ranks it knows to have gone."""

    gone: dict[Rank, bool]
    waits: list[tuple[str, float, list[Rank]]]
    regrouping: tuple[str, float] | None = None  # A shrink or grow, and how long it has waited.
    late: list[Rank] = []  # The ranks that it waits for, which only the hub knows.


# Between the ranks of a formed group.


class Hello(_Message):
    """Opens every link. It names the callee too, because ports are reused."""

    group_id: str
    caller: Rank
    callee: Rank


class Welcome(_Message):
    """The callee is there, and will say ``Bye`` before it leaves."""


class Stranger(_Message):
    """The port no longer belongs to the rank that was called."""


class Evicted(_Message):
    """The caller has been given up."""


class Part(_Message):
    """One rank's share of an exchange. ``seen`` counts the results that it had by then."""

    key: Key
    rank: Rank
    data: bytes
    seen: int


class Result(_Message):
    """A finished exchange. Every rank is known to have the first ``stable`` results."""

    key: Key
    parts: tuple[bytes, ...]
    stable: int


class Failure(_Message):
    """An exchange that cannot finish, because ``ranks`` left without contributing."""

    key: Key
    ranks: list[Rank]


class Poll(_Message):
    """Asks the hub which ranks an exchange waits for."""

    key: Key


class Lacking(_Message):
    """Answers a ``Poll``."""

    ranks: list[Rank]


class Abandoned(_Message):
    """Tells the hub, which recruits for a grow, that the sender has given that grow up.

    With ``timed_out``, the sender still waits, for the error that all ranks are to share.
    """

    timed_out: bool = False


class Attach(_Message):
    """Takes the callee as the hub, and tells it what an earlier hub may not have."""

    gone: dict[Rank, bool]
    parts: list[Part]
    results: list[Result]


class Left(_Message):
    """Ranks that have gone, each with whether it closed cleanly."""

    gone: dict[Rank, bool]


class Data(_Message):
    """Bytes of a higher layer, between a rank and the hub."""

    data: bytes


class Bye(_Message):
    """The sender is leaving. A hub hands over the parts that nobody else could send again."""

    clean: bool
    parts: list[Part]


class Farewell(_Message):
    """Confirms a ``Bye``, and so everything before it."""


RendezvousMessage = Claim | Withdraw | Waiting | Released | Refused | Roster
LinkMessage = Hello | Welcome | Stranger | Evicted | Attach | Left | Bye | Farewell
WaitlistMessage = Apply | Watch | Joiners | Recruits | Admit | Admission
StatusMessage = Register | StatusQuery | Overview | Query | Report
ExchangeMessage = Part | Result | Failure | Poll | Lacking | Abandoned
Message = RendezvousMessage | WaitlistMessage | StatusMessage | LinkMessage | ExchangeMessage | Data

_encoder = msgspec.msgpack.Encoder()
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    return HEADER + _encoder.encode(message)


def decode(frame: bytes) -> Message:
    """Decode a frame; whatever is wrong with it raises ``ProtocolError``."""
    if not frame.startswith(HEADER):
        if frame.startswith(_MAGIC) and len(frame) >= len(HEADER):
            raise VersionError(frame[len(_MAGIC)])
        raise ProtocolError("not an aiocoll message")
    try:
        return _decoder.decode(memoryview(frame)[len(HEADER) :])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(str(error)) from None
