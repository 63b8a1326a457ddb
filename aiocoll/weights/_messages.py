"""What a publisher's rank 0 and a replica's rank 0 say to each other.

A replica makes contact, and is given a `Ticket` to a group of both parties' ranks. There it gets an
`Offer` for each version. If it wants that, it gets a `Route`, and another each time that one is
cut. When it has all the bytes it gets a `Commit`. It answers each of the three with a `Status`.
While a version takes long, each of its ranks is also sent empty messages, which it sends back.
A publisher that has lost its name asks each replica which publisher it finds at the rendezvous.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from aiocoll import register_type
from aiocoll.weights._layout import Layout

Layouts: TypeAlias = tuple[Layout, ...]
"""A party's, by rank."""


@register_type
@dataclass(frozen=True)
class Ticket:
    """The group that the publisher's ranks and then a replica's are to join."""

    group: str
    sources: int
    targets: int


@register_type
@dataclass(frozen=True)
class Offer:
    """A version that is being published."""

    version: int
    sources: Layouts | None
    """None if they are those of the last offer."""
    stall_seconds: float
    """The seconds for which a replica waits for its neighbour in a chain."""
    checked: bool
    """Whether the publisher's ranks are known to agree on it. A stream waits for such an offer."""


@register_type
@dataclass(frozen=True)
class Route:
    """A replica's place in a chain: the groups that it shares with the one before and after it."""

    start: int
    """The first bucket that the chain is sent."""
    upstream: str | None
    """None for the first of the chain, which the publisher feeds."""
    downstream: str | None


@register_type
@dataclass(frozen=True)
class Commit:
    """Confirms that the publisher's arrays were unchanged until the replica had all of them."""

    keep: bool
    """False if its ranks have turned out to disagree, so that the version is to be thrown away."""


@register_type
@dataclass(frozen=True)
class Status:
    """How far all the ranks of a replica have come with the version on offer."""

    stage: Literal["early", "wanting", "whole", "finished"]
    position: int = 0
    """The first bucket that some rank lacks."""
    streams: bool = False
    upstream: str | None = None
    """This and the next are the groups that it keeps from its last route, if they still work."""
    downstream: str | None = None
