import anyio
import pytest
from waiting import PATIENCE, assert_usable, failure, results

import aiocoll


@pytest.fixture
def formed():
    """Waits for splits, and closes their groups after the test."""
    groups = []

    def formed(splits):
        new = results(splits)
        groups.extend(filter(None, new))
        return new

    yield formed
    results(group.close(0) for group in groups)


def test_colours_order_and_none(make_groups, formed):
    parents = make_groups(5)
    choices = [("x", 5), (7, None), ("x", -1), (None, None), ("x", 5)]
    a, b, c, d, e = formed(g.split(*choice) for g, choice in zip(parents, choices, strict=True))
    assert d is None
    assert [(g.rank, g.parent_ranks) for g in (c, a, e)] == [(r, [2, 0, 4]) for r in range(3)]
    assert (b.rank, b.world_size, b.parent_ranks) == (0, 1, [1])
    assert aiocoll.get_group("default/x", 0) is c and c.backends == parents[0].backends
    for groups in ([c, a, e], [b], parents):
        assert_usable(groups)


def test_splits_that_overlap_pair_in_the_order_of_their_calls(triple, formed):
    splits = [[g.split(0), g.split(g.rank % 2), g.split(1, -g.rank)] for g in triple]
    whole, halves, reverse = map(formed, zip(*splits, strict=True))
    assert [g.parent_ranks for g in halves] == [[0, 2], [1], [0, 2]]
    for groups in (whole, halves[::2], reverse[::-1]):
        assert [group.rank for group in groups] == list(range(len(groups)))
        assert_usable(groups)


def test_a_child_outlives_its_parent_and_splits_again(triple, formed):
    children = formed(group.split(0) for group in triple)
    triple.close().wait(PATIENCE)
    assert_usable(children)
    assert_usable(formed(child.split(1) for child in children))


def test_close_lets_a_split_finish(pair, formed):
    splits = [group.split(0) for group in pair]
    pair.close().wait(PATIENCE)
    assert_usable(formed(splits))


def test_a_split_against_another_call_is_a_mismatch(pair):
    errors = map(failure, [pair[0].split(0), pair[1].barrier()])
    assert [type(error) for error in errors] == [aiocoll.MismatchError] * 2
    assert_usable(pair)


@pytest.mark.anyio
async def test_a_cancelled_split_is_withdrawn_even_behind_another(pair, formed):
    first = pair[0].split("first")
    with anyio.move_on_after(0.02):
        await pair[0].split("second")
    assert_usable(formed([first, pair[1].split("first")]))
    assert isinstance(failure(pair[1].split("second")), aiocoll.WithdrawnError)
    assert_usable(formed(group.split("third") for group in pair))


@pytest.mark.anyio
async def test_a_split_cancelled_at_any_moment_hangs_nobody(pair):
    for step in range(12):
        theirs = pair[1].split(step)
        with anyio.move_on_after(step * 0.001):
            (await pair[0].split(step)).abort()
        error = failure(theirs)
        assert error is None or isinstance(error, aiocoll.CollectiveError)
        await aiocoll.destroy_group(f"default/{step}")
        assert_usable(pair)
