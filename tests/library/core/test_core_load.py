"""Load alone breaks no group, and a large transfer holds up nothing else."""

import math
import queue
import time

import numpy as np
import pytest
from internals.faults import before, cut_log
from waiting import PATIENCE, assert_usable, eventually, failure, results

import aiocoll

MIB = 2**20
engine_only = pytest.mark.parametrize("backend", ["socket"], indirect=True)


class Gate:
    """Holds back what rank 0's engine is given, until the test lets it through."""

    def __init__(self, monkeypatch):
        from socket_backend import SocketBackend

        def start(engine, call):
            self.start(engine, call) if engine.context.rank else self.held.put((engine, call))

        self.held, self.start = queue.SimpleQueue(), SocketBackend.start
        monkeypatch.setattr(SocketBackend, "start", start)

    def pass_one(self):
        engine, call = self.held.get(timeout=PATIENCE)
        self.start(engine, call)
        return (call.inputs or call.outputs)[0].array

    def pass_until(self, futures):
        passed = []
        while not all(future.done() for future in futures):
            if self.held.empty():
                time.sleep(0.001)
            else:
                passed.append(self.pass_one())
        return passed


def message(pair, value, nbytes, **options):
    sent = pair[0].send(np.full(nbytes, value, "u1"), 1, **options)
    return [sent, pair[1].recv(0, tag=options.get("tag", 0))]


@engine_only
def test_small_calls_and_objects_pass_a_large_transfer_that_stands_still(pair, monkeypatch):
    gate = Gate(monkeypatch)
    large = message(pair, 7, MIB)
    assert eventually(lambda: not gate.held.empty())
    assert_usable(pair)
    ragged = [[np.ones(1), np.ones(3)]] * 2
    assert len(results(map(aiocoll.Group.alltoall, pair, ragged))[1][0]) == 3
    secret = {"text": "x" * MIB, "array": np.arange(MIB)}
    for gathered in results(group.allgather_object(secret) for group in pair):
        assert [each["text"] for each in gathered] == [secret["text"]] * 2
        assert all((each["array"] == secret["array"]).all() for each in gathered)
    received = results([pair[0].send_object(secret, 1, tag=1), pair[1].recv_object(0, tag=1)])[1]
    assert received["text"] == secret["text"]
    assert [array.size for array in gate.pass_until(large)] == [MIB]


@engine_only
def test_large_transfers_take_turns_unless_they_have_one_key(pair, monkeypatch):
    gate = Gate(monkeypatch)
    futures = [*message(pair, 1, 32 * MIB, tag="a"), *message(pair, 2, 8 * MIB, tag="a")]
    futures += message(pair, 3, 8 * MIB, tag="b")
    assert_usable(pair)  # All have matched by now.
    order = [int(array[0]) for array in gate.pass_until(futures)]
    assert sorted(order) == [1] * 8 + [2] * 2 + [3] * 2
    assert order[-3:] == [1, 2, 2]
    assert [np.unique(each).tolist() for each in results(futures)[1::2]] == [[1], [2], [3]]


@pytest.mark.parametrize("backend", ["shm"], indirect=True)
def test_a_later_transfer_in_shared_memory_ends_before_a_much_longer_one(pair):
    ended = []
    arrays = {key: np.ones((2, size * MIB), "u1") for key, size in (("long", 400), ("short", 1))}
    futures = []
    for key, array in arrays.items():
        futures += [group.allreduce(array[group.rank], key=key) for group in pair]
        futures[-1].add_done_callback(lambda _, key=key: ended.append(key))
    results(futures)
    assert eventually(lambda: len(ended) == 2) and ended == ["short", "long"]
    assert all(array.min() == array.max() == 2 for array in arrays.values())


@engine_only
def test_a_deadline_spares_what_is_queued_or_moving(make_groups, monkeypatch):
    pair = make_groups(2, heartbeat_timeout=2)
    gate = Gate(monkeypatch)
    moving = message(pair, 1, 24 * MIB, timeout=0.3)
    queued = message(pair, 2, 8 * MIB, timeout=0.3)
    for _ in range(6):  # In all, past the deadline by more than the heartbeat timeout.
        time.sleep(0.5)
        gate.pass_one()
    gate.pass_until(moving + queued)
    assert [each[-1] for each in results(moving + queued)[1::2]] == [1, 2]


@engine_only
def test_a_transfer_that_stands_still_past_its_deadline_breaks_the_group(make_groups, monkeypatch):
    pair = make_groups(2, heartbeat_timeout=2)
    Gate(monkeypatch)
    mine, theirs = map(failure, message(pair, 1, MIB, timeout=0.3))
    assert isinstance(mine, aiocoll.CollectiveTimeout) and isinstance(mine, aiocoll.PeerLostError)
    assert not isinstance(mine, aiocoll.WithdrawnError) and mine.ranks == (1,)
    assert isinstance(theirs, aiocoll.PeerLostError)
    assert isinstance(failure(pair[0].barrier()), aiocoll.PeerLostError)


@engine_only
def test_a_transfer_that_stands_still_without_a_deadline_is_warned_of(
    make_groups, monkeypatch, log
):
    monkeypatch.setenv("AIOCOLL_STALL_SECONDS", "0.2")
    pair = make_groups(2)
    gate = Gate(monkeypatch)
    futures = message(pair, 1, MIB)
    assert eventually(lambda: any("on rank 1 for rank 0" in text for text in log.messages))
    gate.pass_until(futures)
    results(futures)


@engine_only
def test_a_log_link_that_fails_between_live_ranks_names_both(make_groups):
    pair = make_groups(2, heartbeat_timeout=1)
    cut_log(pair[1])
    for error in map(failure, [group.barrier() for group in pair]):
        assert isinstance(error, aiocoll.PeerLostError) and error.ranks == (0, 1)


@pytest.mark.parametrize("nbytes", [8, 80_000])
def test_a_burst_of_deadlines_ends_alike_on_all_ranks_and_breaks_nothing(triple, nbytes):
    futures = [
        [group.allreduce(np.ones(nbytes, "u1"), key=key, timeout=0.05) for group in triple]
        for key in range(300)
    ]
    for each in futures:
        errors = list(map(failure, each))
        assert errors == [None] * 3 or all(isinstance(e, aiocoll.WithdrawnError) for e in errors)
    assert_usable(triple)


@pytest.mark.parametrize("kind", ["barrier", "send"])
def test_many_timeouts_never_list_all_that_is_pending(pair, kind, monkeypatch):
    group = pair[1]
    before(monkeypatch, "listing what waits", lambda _: pytest.fail("it costs n"))
    futures = [
        group.barrier(key=key, timeout=0.2)
        if kind == "barrier"
        else group.send(np.ones(1), 0, timeout=0.2)
        for key in range(3000)
    ]
    assert {type(failure(future)).__name__ for future in futures} == {"CollectiveTimeout"}
    monkeypatch.undo()
    assert results(each.barrier(key="end", timeout=math.inf) for each in pair) == [None] * 2


def test_messages_go_on_as_one_sequencer_after_another_closes(make_groups):
    groups = make_groups(5)
    sender, receiver = groups[3:]
    for leaver in groups[:3]:
        failure(sender.send(np.zeros(1), 4, timeout=0.01))
        early = [sender.send(np.full(size, leaver.rank), 4) for size in (1, 100_000)]
        waiting = receiver.recv_object(3, tag="later")
        leaver.close().wait(PATIENCE)
        assert isinstance(failure(receiver.recv(3)), aiocoll.CollectiveTimeout)
        assert [receiver.recv(3).wait(PATIENCE)[-1] for _ in early] == [leaver.rank] * 2
        assert results([*early, sender.send_object("x", 4, tag="later"), waiting])[-1] == "x"
        assert leaver.rank in failure(sender.barrier()).ranks
