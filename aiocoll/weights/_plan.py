"""Which bytes go from which rank of a publisher to which ranks of a replica."""

from collections.abc import Sequence
from dataclasses import dataclass

from aiocoll.weights._layout import Layout

BUCKET_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class Bucket:
    """Flat bytes that one rank of the publisher packs, and some ranks of a replica all need."""

    index: int
    """Its place in `Plan.buckets`."""
    source: int
    destinations: tuple[int, ...]
    """Ranks of the replica, in rising order."""
    nbytes: int
    """At least 1, and at most the plan's ``bucket_bytes``."""


@dataclass(frozen=True, slots=True)
class Plan:
    """The buckets of one update, in the order in which to send them. Sources take turns."""

    buckets: tuple[Bucket, ...]


def check_sources(sources: Sequence[Layout]) -> None:
    """Check that a publisher's layouts, by rank, make whole tensors.

    Raises:
        ValueError: Its ranks disagree about a tensor, or shards overlap or leave a hole.
    """
    raise NotImplementedError


def check_targets(targets: Sequence[Layout]) -> None:
    """As `check_sources`, for a replica. One of a single rank may keep any part of a tensor."""
    raise NotImplementedError


def make_plan(
    sources: Sequence[Layout], targets: Sequence[Layout], bucket_bytes: int = BUCKET_BYTES
) -> Plan:
    """Plan an update. Equal arguments give an equal plan in every process. Slow: keep the result.

    Names that only the publisher has are left out.

    Raises:
        ValueError: As `check_sources` and `check_targets`.
        MismatchError: A name, shape or dtype of the replica does not fit: the replica's fault.
    """
    raise NotImplementedError
