"""How a call to the log, or to a backend, can end."""

from typing import Any, Final, TypeAlias

from msgspec import Struct


class Done(Struct, frozen=True):
    """The outcome of a call that succeeded."""

    sequence: int | None = None
    """Its place in the order of matches, if it was `Call.ordered`."""


DONE: Final = Done()
"""The outcome of a plain success, and the default of `Call.finish`."""


LAUNCHED: Final = Done()
"""Not an end: native code has put the call on its GPU's stream."""


class Received(Struct, frozen=True, eq=False):
    """A receive succeeded. If it had no output, ``data`` holds the send's inputs, end to end."""

    source: int
    signature: str
    data: Any
    """A one-dimensional uint8 array, or None."""
    sequence: int | None = None
    """Set if the send was `Call.ordered`."""


class Mismatch(Struct, frozen=True):
    """The signatures differ: a (rank, signature) pair for each call."""

    calls: tuple[tuple[int, str], ...]
    difference: str = ""
    """What does not fit, where the calls need not be equal."""


class Withdrawn(Struct, frozen=True):
    """``rank`` called it off before the match, when ``missing`` had not arrived.

    ``reason`` is ``"timeout"``, ``"withdrawn"``, ``"key"``, or ``"refused"`` with its ``why``.
    In a scope it may also be ``"deadline"``, ``"left"``, or ``"scope"`` with its ``why``.
    """

    rank: int
    reason: str
    missing: tuple[int, ...] = ()
    why: str = ""
    of_send: bool = False
    """Whether a send was called off. A rank that sends to itself cannot tell that by ``rank``."""


class Undelivered(Struct, frozen=True):
    """A receive has met a send but cannot take it, as for lack of memory. The group goes on."""

    source: int
    error: Exception


class Gone(Struct, frozen=True):
    """The call cannot match because ``ranks`` have closed. Calls that do not need them can."""

    ranks: tuple[int, ...]


class Lost(Struct, frozen=True):
    """The group is broken, because of ``ranks``."""

    ranks: tuple[int, ...]

    @classmethod
    def between(cls, first: int, second: int) -> "Lost":
        """The path between two ranks' hosts has failed.

        The log passes on nothing but a list of ranks, so that is spelled as the way there and back.
        """
        return cls((first, second, first))

    @property
    def ends(self) -> tuple[int, ...]:
        """The two ranks that `between` was given, or none."""
        return self.ranks[:2] if len(self.ranks) == 3 and self.ranks[0] == self.ranks[2] else ()


class Aborted(Struct, frozen=True):
    """This rank's backend was closed first."""


Outcome: TypeAlias = (
    Done | Received | Mismatch | Withdrawn | Undelivered | Gone | Lost | Aborted | Exception
)
"""What `Call.finish` takes. A backend gives `DONE` or an exception; the rest are the core's."""
