"""Matching costs one round trip to the hub, which concurrent operations share."""

import threading
from collections import Counter

import numpy as np
import pytest
from aiocoll._matching import backends

from aiocoll._control import ControlChannel
from aiocoll._core import reactor
from aiocoll.testing import local_groups

ONE_ROUND_TRIP = {(way, rank): 1 for way in ("to hub", "from hub") for rank in range(3)}


@pytest.fixture
def messages(monkeypatch):
    counts = Counter()
    to_hub, from_hub = ControlChannel.send_to_hub, ControlChannel.send_from_hub

    def count_to_hub(team, data):
        counts["to hub", team.rank] += 1
        to_hub(team, data)

    def count_from_hub(team, ranks, data):
        counts.update(("from hub", rank) for rank in ranks)
        from_hub(team, ranks, data)

    monkeypatch.setattr(ControlChannel, "send_to_hub", count_to_hub)
    monkeypatch.setattr(ControlChannel, "send_from_hub", count_from_hub)
    monkeypatch.setattr(backends, "_ASK_SECONDS", 600)  # Or a slow machine would add inquiries.
    return counts


def sum_together(groups, keys):
    """The reactor is kept busy, so that the calls are concurrent however slowly they are made."""
    made = threading.Event()
    reactor.loop().call_soon_threadsafe(made.wait, 5)
    futures = [group.allreduce(np.ones(1), key=key) for group in groups for key in keys]
    made.set()
    assert [future.wait(30) for future in futures] == [3] * len(futures)


@pytest.mark.parametrize("keys", [[None], [None] * 100, range(100)], ids=["one", "many", "keyed"])
def test_one_round_trip_matches_them_all(engines, messages, keys):
    with local_groups(3, backend="native") as groups:
        for _ in range(3):
            messages.clear()
            sum_together(groups, keys)
            assert messages == ONE_ROUND_TRIP


def test_unchecked_collectives_cost_no_message(engines, messages):
    with local_groups(3, backend="native", check=False) as groups:
        messages.clear()
        sum_together(groups, [None] * 10)
        assert not messages
