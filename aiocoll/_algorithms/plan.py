"""A plan: the calls that an engine must make for one collective or message, in steps."""

from collections.abc import Iterator
from typing import TypeAlias

from msgspec import Struct

from aiocoll.backend import Call


class Last(Struct):
    """A plan's final calls. Nothing follows them, so the next plan need not wait for their end."""

    calls: list[Call]


Plan: TypeAlias = Iterator[list[Call] | Last]
"""Yields calls for the engine, and is resumed when all of them have ended."""
