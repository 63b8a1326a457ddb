"""The rules of matching, and of the log between hosts, with no sockets."""

import contextlib
import time
from unittest.mock import Mock

import pytest
from matching_world import SLICE, World

from aiocoll._core.outcomes import DONE, Aborted, Gone, Lost, Mismatch, Withdrawn
from aiocoll._log.link import LogLink


@pytest.fixture
def make_world():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(World(*arguments, **options))


@pytest.fixture
def world(make_world):
    return make_world(3)


def outcomes(world, *calls):
    world.settle()
    return [each.outcome for each in calls]


def test_a_waiting_key_holds_up_no_other(world):
    lonely = world.ranks[0].submit(key=b"a")
    others = [rank.submit(key=b"b") for rank in world.ranks]
    assert outcomes(world, lonely, *others) == [None, DONE, DONE, DONE]


def test_calls_share_frames(world):
    calls = [rank.submit(key=b"%d" % key) for rank in world.ranks for key in range(100)]
    assert set(outcomes(world, *calls)) == {DONE}
    assert max(len(frames) for _, _, frames in world.sent) <= 2


def test_the_traffic_of_a_small_allreduce_grows_with_the_ranks(make_world):
    def bytes_for_each_rank(size):
        world = make_world(size)
        assert set(outcomes(world, *(rank.submit() for rank in world.ranks))) == {DONE}
        last = {(sender, to): frames for sender, to, frames in world.sent}
        return sum(len(frame) for frames in last.values() for frame in frames) / (size - 1)

    assert bytes_for_each_rank(32) == bytes_for_each_rank(4)


def test_large_transfers_of_different_keys_take_turns(make_world):
    world = make_world(2)
    long = [rank.submit(key=b"long", slices=20) for rank in world.ranks]
    world.settle(but=["end_slice"])
    short = [rank.submit(key=b"short", slices=2) for rank in world.ranks]
    world.settle(but=["end_slice"])
    while not all(made.outcome for made in short):
        world.steps()[0]()
    assert [made.outcome for made in long] == [None, None]
    assert outcomes(world, *long, *short) == [DONE] * 4
    assert (long[0].array[::SLICE] == long[0].values + long[1].values).all()


def test_a_mismatch_shows_every_call(world):
    calls = [rank.submit(signature=text) for rank, text in zip(world.ranks, "xyx", strict=True)]
    assert set(outcomes(world, *calls)) == {Mismatch(((0, "x"), (1, "y"), (2, "x")))}


def test_a_withdrawn_round_answers_late_arrivals_after_its_rank_and_sequencer_left(world):
    a, b, c = world.ranks
    call = a.submit()
    call.withdraw("timeout")
    expected = Withdrawn(0, "timeout", (1, 2))
    assert outcomes(world, call) == [expected]
    for rank in (a, b):
        rank.close()
        world.settle()
    assert outcomes(world, c.submit(), c.submit()) == [expected, Gone((0, 1))]


def test_a_refusal_keeps_its_turn(world):
    a, b, c = world.ranks
    a.refuse()
    world.settle()
    calls = b.submit(), c.submit(), a.submit(), b.submit(), c.submit()
    assert outcomes(world, *calls) == [Withdrawn(0, "refused", (), "bad")] * 2 + [DONE] * 3


@pytest.mark.parametrize("key_memory", [0, 600])
def test_a_ban_outlasts_the_memory_of_its_uses(make_world, key_memory):
    world = make_world(3, key_memory=key_memory)
    early = world.ranks[1].submit(key=b"k")
    world.settle()
    world.ranks[0].ban(b"k")
    assert outcomes(world, early) == [Withdrawn(0, "key")]
    for _ in range(2):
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
    assert (first, second.signature) == (Withdrawn(0, "withdrawn", (1,), of_send=True), "x2")


def test_a_receive_from_anyone_takes_the_oldest_message_whose_signature_it_must_start(world):
    a, b, c = world.ranks
    for rank, signature in (c, "xc"), (b, "xb"), (a, "y"):
        send = rank.submit("send", peer=0, signature=signature)
        world.settle()
    *received, wrong, sent = outcomes(world, *(a.submit("recv") for _ in range(3)), send)
    assert [each.source for each in received] == [2, 1]
    assert wrong == sent == Mismatch(((0, "y"), (0, "x")))


def test_messages_carry_on_under_a_new_sequencer(world):
    a, b, c = world.ranks
    before, doomed, anyone = b.submit("recv", peer=2), b.submit("recv", peer=0), b.submit("recv")
    world.settle()
    a.close()
    during = c.submit("send", peer=1)
    assert outcomes(world, during, doomed, anyone) == [DONE, Gone((0,)), None]
    assert before.outcome.source == 2
    c.close()
    assert outcomes(world, anyone) == [Gone((0, 2))]


@pytest.mark.parametrize("closer", [0, 1])
@pytest.mark.parametrize("finished", [True, False])
def test_closing_fails_peers_only_if_a_part_is_left_undone(make_world, closer, finished):
    world = make_world(3, bypass=False)
    calls = [rank.submit() for rank in world.ranks]
    world.settle(but=["end_slice"])
    if finished:
        world.ranks[closer].end_slice()
    world.ranks[closer].close()
    world.settle(but=["end_slice"])
    expected = [Aborted() if rank == closer else Lost((closer,)) for rank in range(3)]
    assert outcomes(world, *calls) == ([DONE] * 3 if finished else expected)


@pytest.mark.parametrize("unlucky", [1, 2])
def test_a_missed_handover_breaks_the_group(world, unlucky):
    a, b, c = world.ranks
    calls = b.submit("recv", peer=2), c.submit("recv", peer=1)
    world.settle()
    a.close()
    world.ranks[unlucky].departed(a, 0, clean=True)
    world.settle()
    later = c.submit("send", b"other", peer=1)
    assert outcomes(world, *calls, later) == [Lost((0,))] * 3


@pytest.mark.parametrize(("sender", "to"), [(1, 0), (0, 1)])
def test_a_lost_frame_breaks_the_group(make_world, sender, to):
    world = make_world(2)
    waiting = world.ranks[to].submit("recv", b"other", sender)
    for _ in range(2):
        world.ranks[0].submit("send", peer=1), world.ranks[1].submit("recv", peer=0)
        if to:
            world.ranks[0].frames(world.ranks[1], world.ranks[1].native.unacknowledged(0), 0)
        frames = world.ranks[sender].native.unacknowledged(to)
    world.ranks[to].frames(world.ranks[sender], frames[1:], 0)
    assert waiting.outcome == Lost((0, 1) if to else (1,))


def test_the_sequencer_names_missing_ranks_and_stragglers(world):
    a, b, c = world.ranks
    a.submit(), b.submit()
    b.native.ping()
    world.settle()
    assert [ranks for *_, ranks in b.waiting()] == [(2,)]
    time.sleep(0.01)
    c.submit()
    world.settle()
    assert b.native.counters()[0][2] >= 0.01
    assert c.native.counters()[0] == (0, 0, 0)


def test_a_transfer_is_watched_even_if_its_match_comes_after_word_of_the_close(make_world):
    world = make_world(3, bypass=False)
    _, b, c = world.ranks
    control = Mock(rank=2, hub=0, hosts=[b""] * 3)
    link = LogLink(Mock(native=c.native, shared=False), control, heartbeat_timeout=1)
    link._loop = Mock()
    c.submit("recv", peer=1)
    link.peer_closed(1)
    for _ in range(10):
        link._watch()
    b.submit("send", peer=2)
    world.settle(but=["move"])
    control.send_to_hub.assert_not_called()
    for _ in range(10):
        link._watch()
    control.send_to_hub.assert_called_once()
