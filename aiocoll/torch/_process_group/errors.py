"""aiocoll's errors in the terms of torch.distributed: its ranks, its classes and Gloo's words."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

import aiocoll

_RANKS = re.compile(r"\b(ranks? |root=)(\d+(?:, \d+)*)\b")
_BYTES = re.compile(r"(?<!reduce\()(?<!reduce_scatter\()uint8\[(\d+)\]")


def translate(error: BaseException, global_ranks: Sequence[int], seconds: float) -> BaseException:
    """The error that torch's caller gets. It is also of the class of ``error``.

    ``global_ranks`` is empty for the default group. ``seconds`` is the call's timeout.
    """
    if isinstance(error, _Translated):
        return error
    if not isinstance(error, aiocoll.CollectiveError) and type(error) not in (
        ValueError,
        TypeError,
    ):
        return error
    if list(global_ranks) == list(range(len(global_ranks))):
        global_ranks = ()
    state = dict(vars(error))
    text = _reword(str(error), global_ranks)
    if isinstance(error, aiocoll.CollectiveError):
        place = global_ranks.__getitem__ if global_ranks else int
        if "ranks" in state:
            state["ranks"] = tuple(sorted(map(place, state["ranks"])))
        if "calls" in state:
            calls = state["calls"].items()
            state["calls"] = {place(rank): _reword(call, global_ranks) for rank, call in calls}
    if isinstance(error, aiocoll.CollectiveTimeout):
        text = f"Timed out waiting {round(seconds * 1000)}ms, the timeout on this rank: {text}"
    elif isinstance(error, aiocoll.PeerLostError):
        text = f"Connection closed by peer: {text}"
    return _make(type(error), text, state)


class _Translated:
    """Lets an error whose class was made at run time be pickled, as launchers do."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Some classes go by the name of their base, and pickle cannot find those.
        kind = next(each for each in type(self).__mro__[2:] if each.__name__ == each.__qualname__)
        return _make, (kind, str(self), vars(self))


def _make(kind: Any, text: str, state: dict[str, Any]) -> BaseException:
    error = _with_torchs_base(kind)(text)
    vars(error).update(state)
    return error


@functools.cache
def _with_torchs_base(kind: type[BaseException]) -> type[BaseException]:
    """Gloo raises RuntimeError for everything, bad arguments too, and NCCL its own subclass."""
    base = dist.DistBackendError if issubclass(kind, RuntimeError) else RuntimeError
    return type(kind.__name__, (_Translated, kind, base), {"__module__": kind.__module__})


def _reword(text: str, global_ranks: Sequence[int]) -> str:
    def name(match: re.Match[str]) -> str:
        ranks = [int(each) for each in match[2].split(", ")]
        if max(ranks) >= len(global_ranks):
            return match[0]
        listed = ", ".join(str(global_ranks[rank]) for rank in ranks)
        return f"root={listed}" if match[1] == "root=" else f"global {match[1]}{listed}"

    return _RANKS.sub(name, _BYTES.sub(r"\1 bytes", text))
