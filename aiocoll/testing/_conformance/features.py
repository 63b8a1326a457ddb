"""The features, in the order in which they are checked."""

from collections.abc import Callable
from dataclasses import dataclass

from aiocoll.testing._conformance import endings, results, timing, unreachable
from aiocoll.testing._conformance.suite_rank import SuiteRank


@dataclass(frozen=True)
class Feature:
    """A check that every rank runs, once in a group of each of ``sizes``."""

    run: Callable[[SuiteRank], object]
    sizes: tuple[int, ...] = (3, 2)
    kills: bool = False
    """The last rank does not live through it."""
    exits: bool = False


FEATURES = {
    "operations": Feature(results.operations),
    "dtypes": Feature(results.dtypes),
    "reductions": Feature(results.reductions),
    "layouts": Feature(results.layouts),
    "fused-lists": Feature(results.fused_lists),
    "objects": Feature(results.objects),
    "messages": Feature(results.messages),
    "ordering": Feature(results.ordering),
    "split": Feature(results.split),
    "two-groups": Feature(results.two_groups),
    "unchecked": Feature(results.unchecked),
    "mismatch": Feature(timing.mismatch),
    "deadlines": Feature(timing.deadlines),
    "cancellation": Feature(timing.cancellation),
    "completion": Feature(timing.completion),
    "free-loop": Feature(timing.free_loop),
    "leaks": Feature(endings.leaks, sizes=(3,)),
    "closed-peer": Feature(endings.closed_peer),
    "unreachable-peer": Feature(unreachable.unreachable_peer, sizes=(3,)),
    "frozen-peer": Feature(endings.frozen_peer, sizes=(3,)),
    "killed-peer": Feature(endings.killed_peer, sizes=(3,), kills=True),
    "exit": Feature(endings.clean_exit, sizes=(2,), exits=True),
}
