"""What goes over the control sockets: a fixed header, then one MessagePack value."""

import os
from collections.abc import Iterable, Sequence
from typing import Annotated, Self, Union

import msgspec
import numpy as np
import numpy.typing as npt

from aiocoll._control.transport.address import Address
from aiocoll._core.limits import MAX_LABEL_BYTES, MAX_NAME_BYTES, MAX_RANKS

VERSION = 8
# Every version keeps this header, so that any two can tell that they differ.
_MAGIC = b"aiocoll"
HEADER = _MAGIC + bytes([VERSION])

Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]
_Short = Annotated[bytes, msgspec.Meta(max_length=64)]
Label = Annotated[bytes, msgspec.Meta(max_length=MAX_LABEL_BYTES)]
# An exchange's tag, and how many times that tag had been used before.
Key = tuple[str, int]
_PLACE = np.dtype("<u2")


def new_id() -> str:
    return os.urandom(16).hex()


class Member(msgspec.Struct, array_like=True, gc=False):
    """Where a rank listens, and what it brought."""

    ip: _Short
    port: Port
    host: _Short
    offer: bytes
    secret: _Short = b""  # What its keys follow from. Empty with a token, or with no encryption.
    label: Label = b""


class Site(msgspec.Struct, array_like=True, frozen=True):
    """A rendezvous: its host, and an id that is new each time that it starts."""

    host: _Short = b""
    run: Annotated[str, msgspec.Meta(max_length=32)] = ""


class Column(msgspec.Struct, array_like=True):
    """One value a rank, with each distinct value stored once.

    Every rank reads all of it, so the index is packed: there is no object for each rank to decode,
    check and have the garbage collector visit.
    """

    values: list[bytes]
    packed_index: Annotated[bytes, msgspec.Meta(max_length=MAX_RANKS * _PLACE.itemsize)]

    def __post_init__(self) -> None:
        if self._is_uniform():
            return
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
        if self._is_uniform():
            return self.values * (len(self.packed_index) // _PLACE.itemsize)
        values: list[bytes] = np.array(self.values, object)[self.index].tolist()
        return values

    def select(self, ranks: Sequence[int]) -> Self:
        if self._is_uniform():
            return type(self)(self.values, bytes(len(ranks) * _PLACE.itemsize))
        return self.pack(map(self.unpack().__getitem__, ranks))

    def _is_uniform(self) -> bool:
        """Most columns are, and need no NumPy."""
        places = len(self.packed_index) // _PLACE.itemsize
        return len(self.values) == 1 and self.packed_index == bytes(places * _PLACE.itemsize)


class Message(msgspec.Struct, array_like=True, tag=True):
    """The base of all messages, which are tagged with their class's name."""


# Between a joining rank and the rendezvous.


class Claim(Message):
    """Asks for a rank's place in the next generation of a group.

    With no ``rank`` it asks for any place, also as a newcomer to the generation that runs.
    """

    name: str
    rank: Rank | None
    world_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
    member: Member
    job: Annotated[str, msgspec.Meta(max_length=64)] = ""
    labelled: bool = False  # Whether the user chose the label. If not, it may be changed.


class Withdraw(Message):
    """Gives a claim up. Answered with ``Released``."""

    timed_out: bool


class Waiting(Message):
    """The claim stands. Sent again, with ``missing``, when another rank runs out of time."""

    missing: list[Rank]


class Released(Message):
    """The rendezvous no longer holds the claim or the reservation."""

    missing: list[Rank]


class Refused(Message):
    """The rendezvous will not take the claim."""

    reason: str


class Full(Message):
    """Turns down a claim with no rank: a running group of ``size`` live ranks has that name."""

    size: int


class Roster(Message):
    """A formed group: its members, by column."""

    id: str
    ips: Column
    ports: tuple[Port, ...]  # A tuple, which the garbage collector visits only once.
    hosts: Column
    offers: Column
    secrets: Column
    labels: Column
    site: Site = Site()  # The rendezvous that gave it its newest ranks.

    def __post_init__(self) -> None:
        if any(len(it.packed_index) != len(self.ports) * _PLACE.itemsize for it in self._columns):
            raise ValueError("the columns differ in length")

    @property
    def _columns(self) -> tuple[Column, ...]:
        return self.ips, self.hosts, self.offers, self.secrets, self.labels

    @classmethod
    def pack(cls, group_id: str, members: Sequence[Member]) -> Self:
        ips, ports, *rest = zip(*map(msgspec.structs.astuple, members), strict=True)
        hosts, offers, secrets, labels = map(Column.pack, rest)
        return cls(group_id, Column.pack(ips), ports, hosts, offers, secrets, labels)

    def unpack(self) -> list[Member]:
        ips, *rest = (column.unpack() for column in self._columns)
        return list(map(Member, ips, self.ports, *rest))

    def select(self, group_id: str, ranks: Sequence[int]) -> Self:
        """The roster of a subgroup of these ranks."""
        ips, hosts, offers, secrets, labels = (column.select(ranks) for column in self._columns)
        ports = tuple(self.ports[rank] for rank in ranks)
        return type(self)(group_id, ips, ports, hosts, offers, secrets, labels, self.site)

    def without_offers(self) -> Self:
        """Offers that differ could be too long for a message to the rendezvous."""
        return msgspec.structs.replace(self, offers=Column.pack([b""] * len(self.ports)))

    def address(self, rank: int) -> Address:
        return Address("tcp", self.ips.of(rank).decode(errors="replace"), self.ports[rank])


# Between the rendezvous and a running group, or a process that wants to join one.


class Apply(Message):
    """Asks to be admitted. ``waited`` keeps the place of a process that has to ask again."""

    name: Annotated[str, msgspec.Meta(max_length=MAX_NAME_BYTES)]
    member: Member
    waited: Annotated[float, msgspec.Meta(ge=0)]
    labelled: bool = False  # As in ``Claim``.


class Watch(Message):
    """Asks for ``Joiners`` now and at each change, until ``count``, if any, can be reserved."""

    name: str
    count: Rank
    taken: list[Label] = []  # The labels of the ranks that stay.
    vacant: list[Label] = []  # Those of the places to fill, in order, if they had ranks before.
    at_once: bool = False  # Reserve those that wait now, up to ``count``.
    # From exactly half of a group: its id, and their ranks. Only one half gets newcomers.
    half: tuple[str, list[Rank]] | None = None
    site: Site = Site()  # That of the group's roster. No other rendezvous may choose a half.
    saw_death: bool = False  # Then the other half was never whole, and a later run may choose too.


class Joiners(Message):
    """How many newcomers wait."""

    count: int


class Recruits(Message):
    """These are reserved until the sender of ``Watch`` admits them or hangs up."""

    joiners: list[Member]
    outward: str = ""  # The address by which any of them, or the group, reached its host.
    site: Site = Site()  # For the new roster.


class Admission(Message):
    """Gives a newcomer its rank. ``parents`` has each rank's old one, and none for a newcomer.

    The group sends the first newcomer's, and the rendezvous makes the others'.
    """

    roster: Roster
    parents: list[Rank | None]
    rank: Rank

    def __post_init__(self) -> None:
        if len(self.parents) != len(self.roster.ports) or self.rank not in self.places:
            raise ValueError("the rank is not a newcomer's")

    @property
    def places(self) -> list[int]:
        """The newcomers' ranks."""
        return [rank for rank, parent in enumerate(self.parents) if parent is None]


class Register(Message):
    """Lists a group as live, until ``Unregister`` or the end of the connection."""

    name: str
    roster: Roster
    gone: dict[Rank, bool]


class Unregister(Message):
    """Takes a group off the list."""

    group_id: str


# From ``aiocoll status``.


class StatusQuery(Message):
    """Asks the rendezvous for an ``Overview``."""


class Overview(Message):
    """The groups and the newcomers that a rendezvous knows."""

    forming: list[tuple[str, int, list[Rank]]]  # Name, size, and the ranks that it lacks.
    live: list[Register]
    joiners: dict[str, int]


class Query(Message):
    """Asks a rank for a ``Report``."""

    group_id: str
    callee: Rank


class Report(Message):
    """What one rank waits for, and which ranks it knows to have gone."""

    gone: dict[Rank, bool]
    waits: list[tuple[str, float, list[Rank]]]
    regrouping: tuple[str, float] | None = None  # A shrink or grow, and how long it has waited.
    late: list[Rank] = []  # The ranks that it waits for, which only the hub knows.


# Between the ranks of a formed group.


class Origin(msgspec.Struct, array_like=True, frozen=True):
    """Where a subgroup comes from: its parent's id, and its place in a series of that group's."""

    parent: str
    series: str
    number: int


Identity = tuple[str, Origin | None]
"""A group's id, and its origin if it is a subgroup."""


class Carried(Message):
    """A frame on one of a connection's links. The first names the group; an empty one ends it."""

    link: int
    frame: bytes
    group: Identity | None = None


class Hello(Message):
    """Opens every link. It names the callee too, because ports are reused."""

    caller: Rank
    callee: Rank


class Welcome(Message):
    """The callee is there, and will say ``Bye`` before it leaves."""


class Stranger(Message):
    """The port no longer belongs to the rank that was called."""


class Evicted(Message):
    """The caller has been given up."""


class Part(Message):
    """One rank's share of an exchange. ``seen`` counts the results that it had by then."""

    key: Key
    rank: Rank
    data: bytes
    seen: int


class Result(Message):
    """A finished exchange. Every rank is known to have the first ``stable`` results."""

    key: Key
    column: Column
    stable: int

    @property
    def parts(self) -> list[bytes]:
        return self.column.unpack()


class Failure(Message):
    """An exchange that cannot finish, because ``ranks`` left without contributing."""

    key: Key
    ranks: list[Rank]


class Poll(Message):
    """Asks the hub which ranks an exchange waits for."""

    key: Key


class Lacking(Message):
    """Answers a ``Poll``."""

    ranks: list[Rank]


class Abandoned(Message):
    """Tells the hub, which recruits for a grow, that the sender has given that grow up.

    With ``timed_out``, the sender still waits, for the error that all ranks are to share.
    """

    timed_out: bool = False


class Attach(Message):
    """Takes the callee as the hub, and tells it what an earlier hub may not have."""

    gone: dict[Rank, bool]
    parts: list[Part]
    results: list[Result]
    retired: list[Rank] = []


class Left(Message):
    """Ranks that have gone, each with whether it closed cleanly."""

    gone: dict[Rank, bool]
    retired: list[Rank] = []  # Those of them that are in no group which replaced this one.


class Exclude(Message):
    """The sender has given these ranks up on its user's word, and so must the receiver."""

    ranks: list[Rank]
    retired: list[Rank] = []


class Retire(Message):
    """In a ``Question``: asks a rank that is to be excluded to drop out, and form no group."""

    asker: Rank


class Retired(Message):
    """In a ``Question``: these have retired. Yes means that the receiver stays, or passes it on."""

    sender: Rank
    others: list[Rank]


class IsPassingOn(Message):
    """In a ``Question``: whether the receiver has yet to pass a ``Retired`` on."""


class Data(Message):
    """Bytes of a higher layer, between a rank and the hub."""

    data: bytes


class Question(Message):
    """Bytes of a higher layer, from any rank to any other, on a connection of their own."""

    group_id: str
    callee: Rank
    data: bytes


class Answer(Message):
    """To a ``Question``."""

    yes: bool


class Bye(Message):
    """The sender is leaving. A hub hands over the parts that nobody else could send again."""

    clean: bool
    parts: list[Part]
    retires: bool = False  # It has begun no group that replaces this one, and never will.
    retired: list[Rank] = []  # Others that it knows to have, if the hub may not.


class Farewell(Message):
    """Confirms a ``Bye``, and so everything before it."""


_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Union[*Message.__subclasses__()])


def encode(message: Message) -> bytes:
    return HEADER + _encoder.encode(message)


def decode(frame: bytes) -> Message | None:
    """Return the message in a frame, or ``None`` if anything is wrong with it."""
    body = memoryview(frame)[len(HEADER) :]
    try:
        return _decoder.decode(body) if frame.startswith(HEADER) else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def other_version(frame: bytes) -> int | None:
    """Return the protocol version of a frame, if it has one that is not ours."""
    is_other = frame.startswith(_MAGIC) and not HEADER.startswith(frame[: len(HEADER)])
    return frame[len(_MAGIC)] if is_other else None
