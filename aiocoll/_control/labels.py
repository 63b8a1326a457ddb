"""Labels: the names that ranks keep while their numbers change."""

import itertools
import os
import socket
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from aiocoll._control.transport.messages import Apply, Claim, Member
from aiocoll._core.errors import CollectiveError, MismatchError
from aiocoll._core.limits import MAX_LABEL_BYTES

# Leaves room for the number that `make_unique` may add.
_DEFAULT_BYTES = MAX_LABEL_BYTES - 8
_MOST_SHOWN = 4


def check_label(label: object) -> str | None:
    if label is None:
        return None
    if not isinstance(label, str):
        raise TypeError(f"label must be a str, not {type(label).__name__}")
    if not 0 < (size := len(label.encode(errors="replace"))) <= MAX_LABEL_BYTES:
        raise ValueError(f"a label has 1 to {MAX_LABEL_BYTES} bytes, not {size}")
    if not label.isprintable():
        raise ValueError(f"a label has only printable characters, unlike {label!r}")
    return label


def encode(label: str | None) -> bytes:
    """Without a label, a rank goes by its host and process id."""
    if label is not None:
        return label.encode()
    return f"{socket.gethostname()}:{os.getpid()}".encode(errors="replace")[-_DEFAULT_BYTES:]


def decode(label: bytes) -> str:
    """Another process chose these bytes, and they may end up on a terminal."""
    text = label.decode(errors="replace")
    return text if text.isprintable() else ascii(text)[1:-1]


def make_unique(joiners: Iterable[Claim | Apply], taken: Iterable[bytes]) -> list[Member]:
    """Number each default label that is taken, as when one process holds several ranks."""
    joiners = list(joiners)
    taken = {*taken, *(each.member.label for each in joiners if each.labelled)}
    members = []
    for each in joiners:
        label, numbers = each.member.label, itertools.count(len(taken))
        while not each.labelled and label in taken:
            label = b"%s#%d" % (each.member.label[-_DEFAULT_BYTES:], next(numbers))
        taken.add(label)
        members.append(replace(each.member, label=label))
    return members


def in_use(label: bytes, holder: str) -> str:
    return f"the label {decode(label)!r} is taken by {holder}. Give each rank a label of its own"


def legend(ranks: Iterable[int], labels: Sequence[str]) -> str:
    """What follows a text that names these ranks: `` (rank 1 is 'a', rank 2 is 'b')``."""
    ranks = [rank for rank in ranks if rank < len(labels)]
    parts = [f"rank {rank} is {labels[rank]!r}" for rank in sorted(ranks[:_MOST_SHOWN])]
    more = ", ..." if len(ranks) > _MOST_SHOWN else ""
    return f" ({', '.join(parts)}{more})" if parts else ""


def add_legend(error: BaseException, labels: Sequence[str]) -> None:
    """End an error's message with the labels of the ranks that it is about, once."""
    if not isinstance(error, CollectiveError) or getattr(error, "_has_legend", False):
        return
    ranks = getattr(error, "ranks", ())
    if isinstance(error, MismatchError):
        calls, counts = error.calls, Counter(error.calls.values())
        ranks = sorted(calls, key=lambda rank: counts[calls[rank]])  # The odd ones out come first.
    if ranks:
        error.args = (f"{error}{legend(ranks, labels)}",)
        vars(error)["_has_legend"] = True
