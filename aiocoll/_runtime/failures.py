"""Words a backend's verdict as the error that the user sees."""

from collections.abc import Sequence

from aiocoll._arrays.abridging import unabridge
from aiocoll._core.errors import (
    BackendError,
    BrokenTimeout,
    CollectiveError,
    CollectiveTimeout,
    GroupClosedError,
    MismatchError,
    PeerLostError,
    ScopeWithdrawn,
    WithdrawnError,
    WithdrawnTimeout,
    name_ranks,
)
from aiocoll._core.outcomes import Gone, Lost, Mismatch, Undelivered, Withdrawn
from aiocoll._diagnostics.differences import describe_mismatch
from aiocoll.backend import Outcome

_UNTOUCHED = "Its arrays are untouched and the group is usable"


def explain(outcome: Outcome, label: str, rank: int, *, receives: bool = False) -> CollectiveError:
    """``label`` names the group and the operation; ``rank`` is this one."""
    match outcome:
        case Mismatch(calls, difference):
            return _mismatch(calls, difference, label)
        case Withdrawn(by, "timeout"):
            return _timed_out(outcome, label, counted=not (receives and by == rank))
        case Withdrawn(_, "deadline"):
            return _timed_out(outcome, label, counted=True)
        case Withdrawn(_, "scope" | "left"):
            return _scope_ended(outcome, label)
        case Withdrawn():
            return _withdrawn(outcome, label)
        case Undelivered(_, cause):
            return explain(cause, label, rank)
        case Gone(ranks):
            return PeerLostError(
                f"{label} cannot go ahead, because {name_ranks(ranks)} closed the group or exited. "
                "Look there for the cause, then shrink() or join again",
                ranks,
            )
        case Lost(ranks):
            return PeerLostError(
                f"{label} failed, and the group is broken: {name_ranks(ranks)} died, froze, was "
                "cut off or gave up in the middle of an operation. shrink() or join again",
                ranks,
            )
        case CollectiveError():
            return outcome
        case Exception():
            error = BackendError(f"{label} failed: {type(outcome).__name__}: {outcome}")
            error.__cause__ = outcome
            return error
    return GroupClosedError(f"{label} had not finished when rank {rank} closed the group")


def cut(label: str, first: Sequence[int], second: Sequence[int]) -> PeerLostError:
    """``first`` and ``second`` are the ranks of two hosts."""
    return PeerLostError(
        f"{label} failed, and the group is broken: the network path between {name_ranks(first)} "
        f"and {name_ranks(second)} was cut, though both ends are alive. shrink() or join again",
        [*first, *second],
    )


def overran(label: str, ranks: Sequence[int]) -> CollectiveTimeout:
    waiting = f", waiting for {name_ranks(ranks)}" if ranks else ""
    return BrokenTimeout(
        f"{label} timed out and could not be withdrawn{waiting}. Its outputs are undefined and the "
        "group is broken: shrink() or join again, and allow more time",
        ranks,
    )


def _mismatch(calls: Sequence[tuple[int, str]], difference: str, label: str) -> MismatchError:
    whole = {call: unabridge(call) for call in {call for _, call in calls}}
    by_rank = {rank: whole[call] for rank, call in calls}
    shown = describe_mismatch([(rank, whole[call]) for rank, call in calls], difference)
    advice = "Make the calls agree. If their order can vary, give each its own key or tag."
    return MismatchError(f"{label}: the ranks disagree{shown}\n{advice}", by_rank)


def _timed_out(outcome: Withdrawn, label: str, *, counted: bool) -> CollectiveTimeout:
    """``counted`` is false for a receive whose own deadline passed, of which nobody else hears."""
    missing = name_ranks(outcome.missing) if outcome.missing else "a partner"
    what = f"{label} timed out: {missing} had not arrived"
    if not counted:
        return CollectiveTimeout(
            f"{what}. {_UNTOUCHED}: the message goes to the next receive", outcome.missing
        )
    error = WithdrawnTimeout(
        f"{what} by the deadline of rank {outcome.rank}. {_UNTOUCHED}. Its other ranks get this "
        "error too: all must retry, or all go on",
        outcome.missing,
    )
    error.of_scope = outcome.reason == "deadline"
    return error


def _scope_ended(outcome: Withdrawn, label: str) -> ScopeWithdrawn:
    summary = outcome.why.partition("\n")[0]
    cause = f"which raised {summary}" if summary else "which was cancelled"
    if outcome.reason == "left":
        cause = "which left the scope without the call that this one waits for"
    error = ScopeWithdrawn(
        f"{label} was withdrawn by rank {outcome.rank}, {cause}. {_UNTOUCHED}", [outcome.rank]
    )
    error.reason, error.why = outcome.reason, outcome.why
    return error


def _withdrawn(outcome: Withdrawn, label: str) -> WithdrawnError:
    cause = {
        "refused": f"whose call was refused ({outcome.why})",
        "key": "which gave up that key, or left it while a rank stayed away for too long, so that "
        "it cannot be used again",
    }.get(outcome.reason, "on request")
    return WithdrawnError(
        f"{label} was withdrawn by rank {outcome.rank}, {cause}. {_UNTOUCHED}", [outcome.rank]
    )
