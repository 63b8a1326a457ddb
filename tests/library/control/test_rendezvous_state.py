import random

import pytest

from aiocoll._control.rendezvous.state import Rendezvous
from aiocoll._control.transport import messages
from aiocoll._control.transport.messages import (
    Apply,
    Claim,
    Member,
    Recruits,
    Refused,
    Released,
    Roster,
    Waiting,
    Watch,
    Withdraw,
)


@pytest.fixture
def state():
    return Rendezvous()


def claim(rank, size, name="g", offer=b"offer"):
    return Claim(name, rank, size, Member(b"127.0.0.1", 1000 + rank, b"host", offer))


def test_the_roster_is_in_rank_order_and_stores_equal_offers_once(state):
    assert state.receive(b"c", claim(2, 3)) == [([b"c"], Waiting([]))]
    state.receive(b"a", claim(0, 3))
    [(peers, roster)] = state.receive(b"b", claim(1, 3, offer=b"other"))
    assert peers == [b"a", b"b", b"c"]
    assert roster.ports == (1000, 1001, 1002)
    assert roster.offers.values == [b"offer", b"other"]
    assert roster.offers.unpack() == [b"offer", b"other", b"offer"]


def test_a_formed_name_starts_a_new_generation(state):
    ids = []
    for generation in (b"1", b"2"):
        state.receive(b"a" + generation, claim(0, 2))
        state.disconnected(b"a1" if generation == b"2" else b"nobody")
        ids.append(state.receive(b"b" + generation, claim(1, 2))[0][1].id)
    assert len(set(ids)) == 2


def test_a_second_claim_is_refused_until_the_first_disconnects(state):
    state.receive(b"a", claim(0, 2))
    [(peers, refusal)] = state.receive(b"b", claim(0, 2))
    assert peers == [b"b"]
    assert "claimed twice" in refusal.reason
    state.disconnected(b"a")
    assert state.receive(b"c", claim(0, 3)) == [([b"c"], Waiting([]))]


def test_disagreeing_on_the_size_refuses_that_group_alone(state):
    state.receive(b"x", claim(0, 2, "other"))
    state.receive(b"a", claim(0, 2))
    [(peers, refusal)] = state.receive(b"b", claim(1, 3))
    assert peers == [b"a", b"b"]
    assert "rank 0 says 2 and rank 1 says 3" in refusal.reason
    assert isinstance(state.receive(b"y", claim(1, 2, "other"))[0][1], Roster)


def test_a_rank_that_timed_out_is_not_blamed(state):
    state.receive(b"a", claim(0, 3))
    state.receive(b"b", claim(1, 3))
    replies = state.receive(b"a", Withdraw(timed_out=True))
    assert replies == [([b"a"], Released([2])), ([b"b"], Waiting([2]))]
    assert state.receive(b"b", Withdraw(timed_out=True)) == [([b"b"], Released([2]))]


@pytest.mark.parametrize("bad", [claim(2, 2), claim(0, 2, "é" * 129)])
def test_impossible_claims_are_refused(state, bad):
    assert isinstance(state.receive(b"a", bad)[0][1], Refused)


def test_damaged_frames_decode_or_are_rejected():
    rng = random.Random(0)
    column = messages.Column.pack([b"a", b"b"])
    samples = [claim(0, 2), Roster("id", column, (1, 2), column, column, column, column)]
    assert [messages.decode(messages.encode(sample)) for sample in samples] == samples
    rejected = 0
    for _ in range(5000):
        frame = bytearray(messages.encode(rng.choice(samples)))
        frame[rng.randrange(len(frame))] = rng.randrange(256)
        cut = bytes(frame[: rng.choice([None, rng.randrange(len(frame))])])
        rejected += messages.decode(cut) is None
    assert rejected > 2500


def test_only_one_half_is_given_newcomers():
    state, member = Rendezvous(), Member(b"", 1, b"", b"")
    for peer in b"x", b"y":
        state.receive(peer, Apply("g", member, 0))

    def answer(peer, ranks):
        watch = Watch("g", 1, half=("id", ranks), saw_death=True)
        return type(state.receive(peer, watch)[0][1])

    assert [answer(b"a", [0]), answer(b"b", [1]), answer(b"c", [0])] == [
        Recruits,
        Refused,
        Recruits,
    ]
