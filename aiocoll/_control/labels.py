"""Labels: the names that ranks keep while their numbers change."""

import itertools
import os
import socket
from collections.abc import Iterable

from msgspec.structs import replace

from aiocoll._control.transport.messages import Apply, Claim, Member
from aiocoll._core.limits import MAX_LABEL_BYTES

# Leaves room for the number that `settle` may add.
_DEFAULT_BYTES = MAX_LABEL_BYTES - 8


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


def settle(joiners: Iterable[Claim | Apply], taken: Iterable[bytes]) -> list[Member]:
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
