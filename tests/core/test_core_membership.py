"""Labels, lost ranks and automatic numbering, with ranks that share this process."""

import os
import socket


import anyio
import pytest
from core_helpers import PATIENCE, assert_usable, eventually, failure, free_port, results

import aiocoll

pytestmark = pytest.mark.timeout(120)


class Site:
    """One address, and the groups formed there, which are all closed after the test."""

    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"

    def join(self, rank, size, **options):
        return aiocoll.join("m", rank=rank, world_size=size, address=self.address, **options)

    def form(self, labels, **options):
        size = len(labels)
        return results(self.join(r, size, label=it, **options) for r, it in enumerate(labels))

    def newcomer(self, label=None):
        return aiocoll.join_running("m", address=self.address, label=label)


@pytest.fixture
def site():
    yield Site()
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


def test_only_the_second_holder_of_a_label_is_refused(site):
    first, twins = site.join(0, 3, label="a"), [site.join(r, 3, label="b") for r in (1, 2)]
    assert eventually(lambda: any(twin._outcome.done() for twin in twins))
    loser = next(rank for rank in (1, 2) if twins[rank - 1]._outcome.done())
    assert "the label 'b' is taken" in str(failure(twins[loser - 1]))
    groups = results([first, twins[2 - loser], site.join(loser, 3, label="c")])
    growing = [group.grow() for group in groups]
    assert "'a' is taken by a live rank" in str(failure(site.newcomer("a")))
    assert_usable(results([*growing, site.newcomer("d")]))


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_a_loss_is_known_with_no_operation_pending(site, loop):
    first, second, third = site.form([None] * 3)

    async def main():
        for _ in range(20):
            with anyio.move_on_after(0.001):
                await first.wait_lost()
        assert not first.wait_lost()._callbacks and first.lost_ranks == []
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
