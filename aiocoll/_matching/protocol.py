"""What ranks tell the hub (records), and what it tells them (verdicts)."""

from typing import Annotated, Final, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from aiocoll._core.limits import MAX_RANKS

T = TypeVar("T")

Rank: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
Role: TypeAlias = Literal["collective", "send", "recv"]

MAX_BATCH: Final = 256
"""Records or verdicts in one message. Handling one must not hold the GIL for long."""


class Malformed(Exception):
    """A message that no rank running this code would send."""


class _Plain(Struct, array_like=True):
    pass


class _Tagged(Struct, array_like=True, gc=False):
    pass


# From a rank. It numbers its calls with serials, and the hub numbers matches in one order.


class Arrive(_Tagged, tag=0):
    serial: Count
    role: Role
    key: bytes
    peer: Rank | None
    signature: str
    """Of a refused call, the reason."""
    refused: bool = False
    nbytes: Count = 0
    scattered: bool = False
    """The data is in several buffers, which decides how it travels."""
    note: bytes | None = None
    """Set in an ordered send: its few bytes, which travel with the match."""


class Withdraw(_Tagged, tag=1):
    serial: Count
    reason: str


class Ban(_Tagged, tag=2):
    key: bytes


class Ask(_Tagged, tag=3):
    """For whom do my collectives wait?"""


class Skip(_Tagged, tag=4):
    """With ``check=False``: I refused the unkeyed collective that had this turn."""

    turn: Count


class Progress(_Plain):
    """How far a closing rank got with the calls that it had been told to run."""

    heard: Count
    """The order of the last match that it heard of."""
    unfinished: frozenset[Count]
    turns: Count
    """With ``check=False``, how many turns it saw to their end."""


class Leave(_Tagged, tag=5):
    progress: Progress | None
    """None if it leaves nothing undone, so that no other rank has to be told."""


class Break(_Tagged, tag=6):
    """Also a verdict, to every rank."""

    ranks: tuple[Rank, ...]


Record: TypeAlias = Arrive | Withdraw | Ban | Ask | Skip | Leave | Break


class Batch(_Plain):
    basis: Rank | None
    """The last hub whose handover the sender heard."""
    first: Count
    """How many records the sender made before these."""
    records: list[Record]


# The hub's state.


class Cause(_Plain):
    """Why a call will never match. ``reason`` is ``"gone"``, or that of a `Withdrawn`."""

    reason: str
    rank: Rank = 0
    ranks: tuple[Rank, ...] = ()
    why: str = ""


class Arrival(_Plain):
    rank: Rank
    call: Arrive
    time: float
    cause: Cause | None = None
    """Set in a message that was called off but keeps its turn."""


class Round(_Plain):
    """The k-th use of one key by every rank."""

    arrivals: list[Arrival]
    cause: Cause | None = None


class Lane(_Plain):
    """The uses of one key."""

    rounds: dict[Count, Round] = {}
    opened: Count = 0
    reached: dict[Rank, Count] = {}
    banned_by: Rank | None = None
    used: float = 0.0


# From the hub.


class Start(_Tagged, tag=7):
    serial: Count
    order: Count
    scattered: bool
    later: list[tuple[Rank, float]]
    """The last ranks to arrive, and by how many seconds each came after this one."""


class Pair(_Tagged, tag=8):
    order: Count
    send: Arrival
    receive: Arrival


class Fail(_Tagged, tag=9):
    serial: Count
    cause: Cause


class Disagree(_Tagged, tag=10):
    serial: Count
    calls: tuple[tuple[Rank, str], ...]


class Missing(_Tagged, tag=11):
    serial: Count
    ranks: tuple[Rank, ...]


class Skipped(_Tagged, tag=12):
    rank: Rank
    turn: Count


class Departed(_Tagged, tag=13):
    rank: Rank
    progress: Progress


class Handover(_Tagged, tag=14):
    """All that a closing hub knew. Every rank gets it, since the next in line may close too."""

    hub: Rank | None
    time: float
    order: Count
    applied: list[Count]
    departed: list[Rank]
    lanes: dict[bytes, Lane]
    posts: list[Arrival]
    retired: dict[bytes, Rank] = {}


Verdict: TypeAlias = (
    Start | Pair | Fail | Disagree | Missing | Skipped | Departed | Break | Handover
)


class Bulletin(_Plain):
    applied: Count
    """How many of the receiver's records the hub has dealt with."""
    verdicts: list[Verdict]


encode = msgspec.msgpack.encode
_batches = msgspec.msgpack.Decoder(Batch)
_bulletins = msgspec.msgpack.Decoder(Bulletin)


def decode_batch(data: bytes) -> Batch:
    return _decode(_batches, data)


def decode_bulletin(data: bytes) -> Bulletin:
    return _decode(_bulletins, data)


def _decode(decoder: "msgspec.msgpack.Decoder[T]", data: bytes) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Malformed(str(error)) from None
