"""A plan: the calls that an engine must make for one collective or message, in steps."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import TypeAlias

from msgspec import Struct

from aiocoll.backend import Call

MESSAGES = ("send", "recv")


class Last(Struct):
    """A plan's final calls. Nothing follows them, so the next plan need not wait for their end."""

    calls: list[Call]


class Ahead(Struct):
    """Calls that keep the engine busy while the plan goes on. It waits only for earlier ones."""

    calls: list[Call]


Step: TypeAlias = list[Call] | Ahead | Last
Plan: TypeAlias = Iterator[Step]
"""Yields calls for the engine. After a plain list it is resumed when all its calls have ended."""


def calls_of(step: Step) -> list[Call]:
    return step if isinstance(step, list) else step.calls


class Lane(Enum):
    """The plans of a lane start in the order of their slices. Lanes run side by side."""

    INWARD = b"i"
    """From a host's ranks to its leader."""
    ENGINE = b"e"
    OUTWARD = b"o"
    """From a leader to its host's ranks."""
    NEARBY = b"n"
    """Messages within a host, which need not wait for the network."""


Stages: TypeAlias = Sequence[tuple[Lane, Plan]]
"""The plans for one slice. Each starts when the one before has ended."""


def in_turn(plans: Sequence[Plan], *, last: bool = True) -> Plan:
    """One plan after the other. ``last`` is false if the caller has more to do after them."""
    for index, plan in enumerate(plans, 1):
        for step in plan:
            is_final = last and index == len(plans)
            yield step.calls if isinstance(step, Last) and not is_final else step
