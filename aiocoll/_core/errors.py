"""The exceptions that aiocoll raises."""

from collections.abc import Iterable, Mapping

_RANKS_SHOWN = 16


class CollectiveError(RuntimeError):
    """Base of every failure of a group or of an operation."""


class MismatchError(CollectiveError):
    """The ranks disagree about an operation.

    Args:
        message: The error's text.
        calls: What each rank called. Also an attribute.
    """

    def __init__(self, message: str, calls: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.calls = dict(calls or {})


class _AboutRanks(CollectiveError):
    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(sorted(ranks))


class CollectiveTimeout(_AboutRanks, TimeoutError):
    """The operation's deadline passed.

    Args:
        message: The error's text.
        ranks: Those that had not arrived. Also an attribute.
    """

    def __reduce__(self) -> tuple[type, tuple[str, tuple[int, ...]]]:
        return type(self), (str(self), self.ranks)


class WithdrawnError(_AboutRanks):
    """The operation was called off before it matched. Its arrays are untouched.

    Args:
        message: The error's text.
        ranks: Those that called it off. Also an attribute.
    """


class PeerLostError(_AboutRanks):
    """Ranks have closed, died, frozen or been cut off. `Group.shrink` goes on without them.

    Args:
        message: The error's text.
        ranks: The lost ones. Also an attribute.
    """


class WithdrawnTimeout(CollectiveTimeout, WithdrawnError):
    """A deadline passed before the match. Every rank of the operation gets this same error."""

    of_scope = False
    """Whether that was the deadline of its whole scope."""


class BrokenTimeout(CollectiveTimeout, PeerLostError):
    """A deadline passed after the match and broke the group. The others get a `PeerLostError`."""


# The name under which `Group.stats` and traces list them.
WithdrawnTimeout.__name__ = BrokenTimeout.__name__ = CollectiveTimeout.__name__


class ScopeWithdrawn(WithdrawnError):
    """The call's scope has ended on another rank. ``reason`` and ``why`` are as in `Withdrawn`."""

    reason = why = ""


ScopeWithdrawn.__name__ = WithdrawnError.__name__


class RemoteError(CollectiveError):
    """A served handler, or the block of `Group.serve`, raised an exception on another rank.

    Args:
        message: The error's text.
        rank: That rank. Also an attribute.
        traceback: The text that Python would have printed there. Also an attribute.
    """

    def __init__(self, message: str, rank: int = 0, traceback: str = "") -> None:
        super().__init__(message)
        self.rank = rank
        self.traceback = traceback


class ResultError(CollectiveError, TypeError):
    """All has arrived, but this rank cannot make the result from it. The group is unharmed."""


class GroupClosedError(CollectiveError):
    """This rank's group is closed."""


class RendezvousError(CollectiveError):
    """The group could not be formed."""


class RankTakenError(RendezvousError):
    """Another process has the rank that this one asked for, or the last place in the group."""


RankTakenError.__name__ = RendezvousError.__name__


class BackendError(CollectiveError):
    """The engine failed while it ran an operation."""


class BackendUnavailableError(CollectiveError):
    """No usable backend answers the request."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Spell ranks for a message: ``rank 3``, ``ranks 1, 2``."""
    ordered = sorted(ranks)
    listed = ", ".join(map(str, ordered[:_RANKS_SHOWN]))
    if len(ordered) > _RANKS_SHOWN:
        listed += f" and {len(ordered) - _RANKS_SHOWN} more"
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"
