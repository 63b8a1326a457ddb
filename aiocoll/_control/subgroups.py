"""How the ranks of a subgroup find that they are one: by a split, or by naming its members."""

import hashlib
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from aiocoll._control.transport.messages import Identity, Origin

SPLIT = "aiocoll.split"


class _Choice(msgspec.Struct, array_like=True, gc=False):
    """A rank's part in a split. Numbers travel as text, which holds any size."""

    color: str | None
    order: str


_choices = msgspec.msgpack.Decoder(_Choice)


def encode_choice(color: int | str | None, order: int) -> bytes:
    label = None
    if color is not None:
        label = ascii(str(color) if isinstance(color, str) else operator.index(color))
    return msgspec.msgpack.encode(_Choice(label, str(operator.index(order))))


def members_with(rank: int, encoded: Sequence[bytes]) -> list[int]:
    """The ranks that chose the same colour as this one, in their new order."""
    choices = list(map(_choices.decode, encoded))
    members = [each for each, choice in enumerate(choices) if choice.color == choices[rank].color]
    return sorted(members, key=lambda each: int(choices[each].order))


def digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


class Subgroups:
    """Numbers the subgroups of one group, in series that all their members count alike.

    So a subgroup needs no rendezvous, and a rank that is called for one knows whether it is still
    to come, or has been and gone. ``on_settled`` is called whenever that changes.
    """

    def __init__(self, parent: str, on_settled: Callable[[], None]) -> None:
        self._parent = parent
        self._on_settled = on_settled
        self._begun: Counter[str] = Counter()
        self._under_way: set[Origin] = set()

    def expects(self, origin: Origin) -> bool:
        return origin.number >= self._begun[origin.series] or origin in self._under_way

    @contextmanager
    def next_of(self, series: str) -> Iterator[Callable[[Sequence[int]], Identity]]:
        """Give what names the series' next subgroup, by its members. Make it within the block."""
        origin = Origin(self._parent, series, self._begun[series])
        self._begun[series] += 1
        self._under_way.add(origin)
        try:
            yield lambda members: (digest(origin, list(members)), origin)
        finally:
            self._under_way.remove(origin)
            self._on_settled()
