"""The rules of matching, with no sockets."""

import contextlib

import pytest
from aiocoll._matching import protocol
from hypothesis import given
from hypothesis import strategies as st
from matching_world import World

from aiocoll._core.limits import KEY_MEMORY_SECONDS
from aiocoll._core.outcomes import Aborted, Gone, Lost, Mismatch, Withdrawn
from aiocoll.backend import DONE


@pytest.fixture
def world():
    return World(3)


def outcomes(world, *calls):
    world.settle()
    return [each.outcome for each in calls]


def test_a_waiting_key_holds_up_no_other(world):
    lonely = world.ranks[0].submit(key=b"a")
    others = [rank.submit(key=b"b") for rank in world.ranks]
    assert outcomes(world, lonely, *others) == [None, DONE, DONE, DONE]


def test_calls_share_messages_and_keys_are_forgotten(world):
    calls = [rank.submit(key=b"%d" % key) for rank in world.ranks for key in range(1000)]
    assert set(outcomes(world, *calls)) == {DONE}
    assert world.messages < 50
    assert set(world.ranks[0].hub._rounds.lanes) <= {b""}


def test_a_mismatch_shows_every_call(world):
    calls = [rank.submit(signature=text) for rank, text in zip(world.ranks, "xyx", strict=True)]
    assert set(outcomes(world, *calls)) == {Mismatch(((0, "x"), (1, "y"), (2, "x")))}


def test_a_withdrawn_round_answers_late_arrivals_after_its_rank_and_hub_left(world):
    a, b, c = world.ranks
    call = a.submit()
    call.withdraw("timeout")
    expected = Withdrawn(0, "timeout", (1, 2))
    assert outcomes(world, call) == [expected]
    for rank in (a, b):
        rank.ledger.close()
        world.settle()
    assert outcomes(world, c.submit(), c.submit()) == [expected, Gone((0, 1))]


def test_a_refusal_keeps_its_turn(world):
    a, b, c = world.ranks
    a.ledger.refuse("barrier", b"", None, "bad")
    calls = b.submit(), c.submit(), a.submit(), b.submit(), c.submit()
    assert outcomes(world, *calls) == [Withdrawn(0, "refused", (), "bad")] * 2 + [DONE] * 3


def test_a_ban_outlasts_the_memory_of_its_uses(world):
    a, b, c = world.ranks
    early = b.submit(key=b"k")
    a.ledger.ban(b"k")
    assert outcomes(world, early) == [Withdrawn(0, "key")]
    for _ in range(3):
        world.now += 0.9 * KEY_MEMORY_SECONDS
        assert outcomes(world, c.submit(key=b"k")) == [Withdrawn(0, "key")]
    world.now += 2 * KEY_MEMORY_SECONDS
    calls = [rank.submit(key=b"k") for rank in world.ranks]
    assert outcomes(world, *calls) == [Withdrawn(0, "key")] * 3


def test_a_withdrawn_send_keeps_its_turn_and_a_withdrawn_receive_does_not(world):
    a, b, _ = world.ranks
    receive = b.submit("recv")
    receive.withdraw()
    assert outcomes(world, receive) == [Withdrawn(1, "withdrawn", (0, 2))]
    a.submit("send", peer=1).withdraw()
    a.submit("send", peer=1, signature="x2")
    world.settle()
    first, second = outcomes(world, b.submit("recv", peer=0), b.submit("recv", peer=0))
    assert (first, second.signature) == (Withdrawn(0, "withdrawn", (1,)), "x2")


def test_a_receive_from_anyone_takes_the_oldest_message_whose_signature_it_must_start(world):
    a, b, c = world.ranks
    for rank, signature in (c, "xc"), (b, "xb"), (a, "y"):
        send = rank.submit("send", peer=0, signature=signature)
        world.settle()
    *received, wrong, sent = outcomes(world, *(a.submit("recv") for _ in range(3)), send)
    assert [each.source for each in received] == [2, 1]
    assert wrong == sent == Mismatch(((0, "y"), (0, "x")))


def test_messages_carry_on_under_a_new_hub(world):
    a, b, c = world.ranks
    before, doomed, anyone = b.submit("recv", peer=2), b.submit("recv", peer=0), b.submit("recv")
    world.settle()
    a.ledger.close()
    during = c.submit("send", peer=1)
    assert outcomes(world, during, doomed, anyone) == [DONE, Gone((0,)), None]
    assert before.outcome.source == 2
    c.ledger.close()
    assert outcomes(world, anyone) == [Gone((0, 2))]


@pytest.mark.parametrize("closer", [0, 1])
@pytest.mark.parametrize("finished", [True, False])
def test_closing_fails_peers_only_if_a_part_is_left_undone(world, closer, finished):
    calls = [rank.submit() for rank in world.ranks]

    def deliver():
        while steps := [s for s in world.steps() if getattr(s, "__name__", "") != "finish"]:
            steps[0]()

    deliver()
    if finished:
        world.ranks[closer].finish()
    world.ranks[closer].ledger.close()
    deliver()
    expected = [Aborted() if rank == closer else Lost((closer,)) for rank in range(3)]
    assert outcomes(world, *calls) == ([DONE] * 3 if finished else expected)


def test_a_missed_handover_breaks_the_group(world):
    a, b, c = world.ranks
    call = b.submit("recv", peer=2)
    a.ledger.close()
    while not c.ledger.handover:
        world.steps()[0]()
    c.ledger.handover = None
    assert outcomes(world, call) == [Lost((0,))]


def test_the_hub_names_missing_ranks_and_stragglers(world):
    a, b, c = world.ranks
    call = b.submit()
    a.submit()
    world.settle()
    b.ledger.ask()
    world.settle()
    assert b.ledger.entries[call.serial].ranks == (2,)
    world.now += 5
    c.submit()
    world.settle()
    assert (b.ledger.waited, c.ledger.waited) == ([0, 0, 5], [0, 0, 0])


@pytest.mark.parametrize("refusers", [1, 2])
def test_unchecked_ranks_survive_a_refusal_only_if_all_refuse(refusers):
    world = World(2, unchecked=True)
    for rank in world.ranks[:refusers]:
        rank.ledger.refuse("barrier", b"", None, "bad")
    call = world.ranks[1].submit(skip_match=True)
    assert outcomes(world, call) == [Lost((0,)) if refusers == 1 else None]


@pytest.mark.parametrize("launched", [True, False])
def test_an_unchecked_call_never_waits_for_a_rank_that_closed(launched):
    world = World(2, unchecked=True)
    world.ranks[0].ledger.close()
    if not launched:
        world.settle()
    call = world.ranks[1].submit(skip_match=True)
    assert outcomes(world, call) == [Lost((0,)) if launched else Gone((0,))]


def _real_messages():
    world, found = World(2), []
    post = world.post
    world.post = lambda *message: (found.append(message[-1]), post(*message))
    a, b = world.ranks
    a.submit(), b.submit(), a.submit("send", peer=1), b.submit("recv"), b.submit("send", peer=1)
    a.submit(key=b"k").withdraw()
    world.settle()
    a.ledger.close()
    world.settle()
    return [each for each in found if isinstance(each, bytes)]


MESSAGES = _real_messages()


@st.composite
def damaged(draw):
    data = draw(st.sampled_from(MESSAGES))
    at = draw(st.integers(0, len(data)))
    return data[:at] + draw(st.binary(max_size=4)) + data[at + draw(st.integers(0, 4)) :]


@given(st.binary() | damaged())
def test_decoders_take_any_bytes(data):
    for decode in (protocol.decode_batch, protocol.decode_bulletin):
        with contextlib.suppress(protocol.Malformed):
            decode(data)
