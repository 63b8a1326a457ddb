"""Labels, lost ranks, and the calls that change a group's ranks, all in this process."""

import os
import socket

import anyio
import pytest
from ports import free_port
from waiting import (
    PATIENCE,
    assert_usable,
    eventually,
    failure,
    give_up,
    has_ended,
    piles_up,
    results,
)

import aiocoll

pytestmark = pytest.mark.timeout(120)


class Site:
    """One address, and the groups formed there, which are all closed after the test."""

    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"
        self.joins = []

    def join(self, rank, size, **options):
        place = {"rank": rank, "world_size": size, "address": self.address}
        self.joins.append(aiocoll.join("m", **place, **options))
        return self.joins[-1]

    def form(self, labels, **options):
        size = len(labels)
        return results(self.join(r, size, label=it, **options) for r, it in enumerate(labels))

    def newcomer(self, label=None):
        self.joins.append(aiocoll.join_running("m", address=self.address, label=label))
        return self.joins[-1]


@pytest.fixture
def site():
    yield (site := Site())
    give_up(site.joins)
    aiocoll.destroy_group("m").wait(PATIENCE)


def waiting(group, count):
    assert eventually(lambda: group.wait_joiners(0).wait(PATIENCE) == count)


def test_labels_are_kept_through_grow_split_and_shrink(site):
    default = f"{socket.gethostname()}:{os.getpid()}"
    groups = site.form(["a b/é", None, None])
    late = [site.newcomer()]
    groups = results([*(group.grow() for group in groups), *late])
    labels = groups[0].labels
    assert [group.labels for group in groups] == [labels] * 4
    assert labels[:2] == ["a b/é", default] and len(set(labels)) == 4
    assert all(label.startswith(default) for label in labels[1:])
    for half in results(group.split(group.rank % 2, -group.rank) for group in groups):
        assert half.labels == [labels[rank] for rank in half.parent_ranks]
        half.close().wait(PATIENCE)
    groups.pop(1).close().wait(PATIENCE)
    for group in results(group.shrink() for group in groups):
        assert group.labels == [labels[0], *labels[2:]]


@pytest.mark.parametrize("label", ["", "x" * 129, "a\n", "\x1b[2J", "\u202e", "\ud800", b"a", 1])
def test_a_bad_label_is_refused_at_the_call(label):
    error = ValueError if isinstance(label, str) else TypeError
    with pytest.raises(error, match="label") as raised:
        aiocoll.join(world_size=1, label=label)
    assert str(raised.value).isprintable()
    with pytest.raises(error, match="label"):
        aiocoll.join_running(address="127.0.0.1:1", label=label)


def test_errors_show_the_labels_of_the_ranks_that_they_name(site):
    groups = site.form(["a", "b", "%s {0} 'c'"])
    last = """rank 2 is "%s {0} 'c'")"""
    for error in map(failure, [group.barrier(timeout=0.05) for group in groups[:2]]):
        assert str(error).endswith(last)
    failure(groups[2].barrier())
    calls = [groups[0].barrier(), groups[1].barrier(), groups[2].allgather_object(1)]
    for error in map(failure, calls):
        assert str(error).endswith(f"(rank 0 is 'a', rank 1 is 'b', {last}")
    groups[2].close().wait(PATIENCE)
    for error in map(failure, [groups[0].barrier(), *(it.shrink(3) for it in groups[:2])]):
        assert str(error).endswith(f" ({last}") and str(error).count("rank 2 is") == 1


def test_a_stall_warning_shows_the_label(site, log, monkeypatch):
    monkeypatch.setenv("AIOCOLL_STALL_SECONDS", "0.05")
    first, second = site.form(["a", "%s"])
    pending = first.barrier()
    assert eventually(lambda: "(rank 1 is '%s')" in log.text)
    results([pending, second.barrier()])


def test_only_the_second_holder_of_a_label_is_refused(site):
    first, twins = site.join(0, 3, label="a"), [site.join(r, 3, label="b") for r in (1, 2)]
    assert eventually(lambda: any(map(has_ended, twins)))
    loser = next(rank for rank in (1, 2) if has_ended(twins[rank - 1]))
    assert "the label 'b' is taken" in str(failure(twins[loser - 1]))
    groups = results([first, twins[2 - loser], site.join(loser, 3, label="c")])
    growing = [group.grow() for group in groups]
    assert "'a' is taken by a live rank" in str(failure(site.newcomer("a")))
    assert_usable(results([*growing, site.newcomer("d")]))


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_a_loss_is_known_with_no_operation_pending(site, loop):
    first, second, third = site.form([None] * 3)

    async def wait_in_vain():
        with anyio.move_on_after(0.001):
            await first.wait_lost()

    async def main():
        assert not await piles_up(wait_in_vain) and first.lost_ranks == []
        own = third.wait_lost()
        third.close()
        with pytest.raises(aiocoll.GroupClosedError, match="before it lost a rank"):
            await own
        assert await first.wait_lost() == await second.wait_lost() == first.lost_ranks == [2]

    anyio.run(main, backend=loop)
    second.abort()
    assert eventually(lambda: first.lost_ranks == [1, 2])
    assert first.wait_lost().result() == [1, 2] and third.lost_ranks == []
    with pytest.raises(aiocoll.GroupClosedError):
        third.wait_lost()


def test_ranks_that_move_on_to_a_grown_group_are_not_lost(site):
    groups = site.form([None] * 3)
    waits = [group.wait_lost() for group in groups]
    results([*(group.grow() for group in groups), site.newcomer()])
    assert [type(failure(wait)) for wait in waits] == [aiocoll.GroupClosedError] * 3


def test_growing_by_whoever_waits(site):
    groups = site.form([None] * 2)
    assert results([group.grow(None) for group in groups]) == groups
    assert_usable(groups)
    late = [site.newcomer(), site.newcomer()]
    waiting(groups[0], 2)
    grown = results([*(group.grow(None) for group in groups), *late])
    assert [group.parent_ranks for group in grown] == [[0, 1, None, None]] * 4
    grown.pop(0).close().wait(PATIENCE)
    left = results([group.grow(None) for group in grown])
    assert [group.parent_ranks for group in left] == [[1, 2, 3]] * 3
    assert_usable(left)


def test_growing_by_whoever_waits_does_not_wait_for_a_rendezvous(site, log):
    with socket.create_server(("127.0.0.1", int(site.address.split(":")[1]))):
        (alone,) = site.form([None])
        assert alone.grow(None).wait(PATIENCE) is alone
    assert "admits nobody while it cannot ask the rendezvous" in log.text


def test_newcomers_take_the_lost_numbers_by_label(site):
    groups = site.form(list("abcde"))
    results([groups[0].close(), groups[3].close()])
    late = []
    for label in "xya":
        late.append(site.newcomer(label))
        waiting(groups[1], len(late))
    replaced = results(
        [late[2], *(groups[r].replace() for r in (1, 2)), late[0], groups[4].replace()]
    )
    for rank, group in enumerate(replaced):
        assert (group.rank, group.labels, group.lost_ranks) == (rank, list("abcxe"), [])
        assert group.parent_ranks == [None, 1, 2, None, 4]
    assert_usable(replaced)
    # A rank that goes while the others wait is replaced too.
    replaced.pop().close().wait(PATIENCE)
    replaced.pop().close().wait(PATIENCE)
    pending = [group.replace() for group in replaced]
    replaced[0].abort()
    failure(pending.pop(0))
    again = results([*pending, late[1], site.newcomer("e"), site.newcomer("a")])
    assert again[0].labels == list("abcye")


def test_bad_exclusions_leave_the_group_usable(site):
    groups = site.form([None] * 3)
    for call in groups[0].shrink, groups[0].replace:
        for exclude, words in ([0], "itself"), (range(3), "every rank"), ([3], "out of range"):
            with pytest.raises(ValueError, match=words):
                call(exclude=exclude)
        for exclude in 1, "1", [True], [1.0]:
            with pytest.raises(TypeError, match="exclude must be"):
                call(exclude=exclude)
        assert "so it has excluded none" in str(failure(call(exclude=[1, 2])))
    assert_usable(groups)


def test_ranks_that_closed_do_not_count_against_the_majority(site):
    *closing, last = site.form([None] * 4)
    results([group.close() for group in closing])
    assert last.shrink().wait(PATIENCE).parent_ranks == [3]


@pytest.mark.parametrize(("size", "stuck"), [(2, [0]), (2, [1]), (4, [0, 1]), (4, [1, 3])])
def test_half_of_the_ranks_can_exclude_the_other_half(site, size, stuck):
    groups, kept = site.form([None] * size), [rank for rank in range(size) if rank not in stuck]
    small = results([groups[rank].shrink(exclude=stuck) for rank in kept])
    assert [group.parent_ranks for group in small] == [kept] * len(kept)
    for rank in stuck:
        assert "gave up on rank" in str(failure(groups[rank].shrink(min_size=1)))
    assert_usable(small)


def test_two_ranks_that_exclude_each_other_do_not_both_go_on(site):
    calls = [group.shrink(exclude=[1 - group.rank]) for group in site.form([None] * 2)]
    assert aiocoll.PeerLostError in [type(failure(call)) for call in calls]


def test_two_ranks_that_replace_each_other_do_not_both_go_on(site):
    groups = site.form([None] * 2)
    site.newcomer("x"), site.newcomer("y")
    waiting(groups[0], 2)
    errors = [*map(failure, [group.replace(exclude=[1 - group.rank]) for group in groups])]
    assert aiocoll.PeerLostError in map(type, errors)
