"""A composition: the calls that an engine must make for one collective or message, in steps."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import TypeAlias

from msgspec import Struct

from aiocoll.backend import Call

MESSAGES = ("send", "recv")


class Last(Struct):
    """A composition's final calls. Nothing follows them, so the next need not await their end."""

    calls: list[Call]


class Ahead(Struct):
    """Calls that keep the engine busy while the composition goes on. It awaits earlier ones."""

    calls: list[Call]


Step: TypeAlias = list[Call] | Ahead | Last
Composition: TypeAlias = Iterator[Step]
"""Yields calls for the engine. After a plain list it is resumed when all its calls have ended."""


def calls_of(step: Step) -> list[Call]:
    return step if isinstance(step, list) else step.calls


class StageQueue(Enum):
    """Its compositions start in the order of their slices. The queues run side by side."""

    INWARD = b"i"
    """From a host's ranks to its leader."""
    ENGINE = b"e"
    OUTWARD = b"o"
    """From a leader to its host's ranks."""
    NEARBY = b"n"
    """Messages within a host, which need not wait for the network."""


Stages: TypeAlias = Sequence[tuple[StageQueue, Composition]]
"""The compositions for one slice. Each starts when the one before has ended."""


def in_turn(compositions: Sequence[Composition], *, last: bool = True) -> Composition:
    """One after the other. ``last`` is false if the caller has more to do after them."""
    for index, composition in enumerate(compositions, 1):
        for step in composition:
            is_final = last and index == len(compositions)
            yield step.calls if isinstance(step, Last) and not is_final else step
