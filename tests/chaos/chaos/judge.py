"""Which outcomes the contract allows."""

from typing import NamedTuple

from chaos.plan import SIZE, Call, Plan


class Outcome(NamedTuple):
    kind: str  # "ok", "WRONG RESULT", or the name of an exception.
    ranks: tuple[int, ...] = ()
    text: str = ""
    touched: bool = False  # Whether a call that failed had changed its array.


def overran(seen: dict[int, dict[int, Outcome]]) -> set[int]:
    return {rank for rank, each in seen.items() if any(map(_overran, each.values()))}


def suspects(plan: Plan, seen: dict[int, dict[int, Outcome]]) -> set[int]:
    """Whom a loss may name: the victim, and any rank whose deadline broke the group first."""
    if plan.cuts:  # It depends on the side. The recovery looks closer.
        return set(range(SIZE))
    return {plan.victim} | overran(seen)


def names_only(outcome: Outcome, ranks: set[int]) -> bool:
    return outcome.kind == "PeerLostError" and bool(outcome.ranks) and set(outcome.ranks) <= ranks


def judge(plan: Plan, seen: dict[int, dict[int, Outcome]]) -> None:
    """``seen`` has, for each rank that lived to tell, the outcome of each of its calls."""
    lost = suspects(plan, seen)
    for index, call in enumerate(plan.calls):
        outcomes = {rank: each[index] for rank, each in seen.items() if index in each}
        context = "".join(f"\n  rank {rank}: {each}" for rank, each in outcomes.items())
        verdicts = {_verdict(plan, call, rank, each, lost) for rank, each in outcomes.items()}
        assert None not in verdicts, f"call {index} ended as it must not: {call}{context}"
        # A loss may reach one rank before the verdict that another has had.
        assert len(verdicts - {"lost"}) <= 1, f"ranks disagree on call {index}: {call}{context}"


def _overran(outcome: Outcome) -> bool:
    return outcome.kind == "CollectiveTimeout" and "group is broken" in outcome.text


def _verdict(plan: Plan, call: Call, rank: int, outcome: Outcome, lost: set[int]) -> str | None:
    """What the outcome says of the call as a whole, or None if it is not allowed."""
    twist, mine = call.twist, rank == call.culprit
    struck = plan.lethal and plan.moment != "idle"
    match outcome.kind:
        case "ok" if twist not in ("mismatch", "refuse"):
            return "ok"
        case "PeerLostError" if struck and (rank == plan.victim or names_only(outcome, lost)):
            return "lost"
        case "CollectiveTimeout" if _overran(outcome):
            # The deadline passed in mid-run, or with no verdict: only these take that long.
            frozen = struck and (plan.fault == "freeze" or plan.cuts)
            return "lost" if frozen and twist == "deadline" and mine else None
    if outcome.touched:
        return None
    match outcome.kind, twist:
        case "MismatchError", "mismatch":
            return "mismatch"
        case "ValueError", "refuse" if mine:
            return "withdrawn"
        case "CollectiveTimeout", "deadline" if outcome.ranks:
            return f"late: {outcome.ranks}" if call.culprit not in outcome.ranks else None
        case "WithdrawnError", "refuse" if mine:
            return None
        case "WithdrawnError", "refuse" | "withdraw" | "withdraw key":
            return "withdrawn" if outcome.ranks == (call.culprit,) else None
    return None
