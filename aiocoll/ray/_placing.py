"""Finds room for the workers."""

from collections.abc import Iterable, Mapping

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table

import aiocoll

from ._waiting import POLL_SECONDS, Deadline

Resources = Mapping[str, float]

# Ray counts resources in these parts of one.
_PARTS = 10_000


def check_room(
    count: int, needs: Resources, places: Iterable[Resources], what: str, advice: str = ""
) -> None:
    room = sum(_fitting(needs, place) for place in places)
    if room < count:
        raise ValueError(
            f"{what} can hold {room} workers of {_spell(needs)} each, not {count}."
            f" Ask for fewer or smaller workers, or make more room{advice}"
        )


def place(
    count: int, needs: Resources, group: PlacementGroup, deadline: Deadline
) -> list[tuple[int, int]]:
    """Each rank's bundle and local rank. The ranks on a node are consecutive."""
    while not group.wait(POLL_SECONDS):
        if placement_group_table(group)["state"] == "REMOVED":
            raise ValueError("the placement group has been removed. Make a new one")
        if not deadline.has_time_left():
            free = ray.available_resources()
            raise aiocoll.RendezvousError(
                f"Ray found no room for {count} workers of {_spell(needs)} each within"
                f" {deadline.seconds:g} s; {_spell({kind: free.get(kind, 0) for kind in needs})}"
                " are free. End other work on the cluster, or raise start_timeout"
            )
    nodes = placement_group_table(group)["bundles_to_node_id"]
    return by_node(count, needs, group.bundle_specs, nodes)


def by_node(
    count: int, needs: Resources, bundles: Iterable[Resources], nodes: Mapping[int, str]
) -> list[tuple[int, int]]:
    # Every bundle gets one worker before any gets a second, which keeps the user's spread.
    slots = sorted(
        (turn, index)
        for index, bundle in enumerate(bundles)
        for turn in range(min(count, _fitting(needs, bundle)))
    )
    on_node: dict[str, list[int]] = {}
    for _, index in slots[:count]:
        on_node.setdefault(nodes[index], []).append(index)
    return [(index, local) for held in on_node.values() for local, index in enumerate(held)]


def _fitting(needs: Resources, place: Resources) -> int:
    return min(
        round(place.get(kind, 0) * _PARTS) // max(round(amount * _PARTS), 1)
        for kind, amount in needs.items()
    )


def _spell(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {kind}" for kind, amount in resources.items())
