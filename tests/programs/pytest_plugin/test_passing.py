"""Tests that use the plugin as a user would. `test_outcomes.py` has those that need a run apart."""

import asyncio
import os
import sys
import warnings

import numpy as np
import pytest

import aiocoll
from aiocoll.testing import distributed_fixture

pytestmark = [pytest.mark.world_size(2), pytest.mark.usefixtures("forked_ranks")]


def test_the_modules_marker_gives_a_group_and_the_variables(group):
    assert group.allgather_object(os.environ["RANK"]).wait() == ["0", "1"]
    assert os.environ["LOCAL_RANK"] == str(group.rank)
    assert os.environ["WORLD_SIZE"] == "2"
    assert aiocoll.get_group() is group


@pytest.mark.world_size([1, 3])
@pytest.mark.parametrize("dtype", [np.int8, np.float64])
async def test_sizes_and_parameters_multiply(group, dtype):
    assert group.world_size in (1, 3)
    assert await group.allreduce(np.ones(1, dtype)) == group.world_size


@pytest.mark.world_size(1)
class TestNearestMarker:
    def setup_method(self):
        self.prepared = os.getpid()

    def test_the_class_beats_the_module(self, group):
        assert group.world_size == 1
        assert self.prepared == os.getppid()

    @pytest.mark.world_size(3, name="mine")
    def test_the_function_beats_the_class(self, group):
        assert (group.world_size, group.name) == (3, "mine")


@pytest.mark.anyio
async def test_anyio_picks_the_loop(group, anyio_backend):
    await group.barrier()
    library, options = anyio_backend
    if library == "trio":
        assert sys.modules["trio"].lowlevel.in_trio_run()
    else:
        assert ("uvloop" in repr(asyncio.get_running_loop())) == bool(options)


@pytest.mark.world_size(2, join=False)
@pytest.mark.parametrize("again", range(2))
async def test_a_bare_join_works_and_is_closed_afterwards(again):
    assert not aiocoll.is_initialized()
    group = await aiocoll.join()
    assert await group.allgather_object(group.rank) == [0, 1]


@pytest.mark.world_size(2, env=False)
def test_the_variables_can_be_left_unset(group):
    assert group.world_size == 2
    assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "AIOCOLL_RANK"} & os.environ.keys()


@pytest.fixture
def prepared(monkeypatch, tmp_path):
    (tmp_path / "made_by_a_fixture.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_BY_A_FIXTURE", "yes")
    return lambda value: value + 1


@pytest.mark.filterwarnings("error:strict")
def test_what_fixtures_did_reaches_the_ranks(prepared, tmp_path, monkeypatch):
    import made_by_a_fixture

    assert prepared(made_by_a_fixture.answer) == 43
    assert os.environ["SET_BY_A_FIXTURE"] == "yes"
    assert os.path.samefile(".", tmp_path)
    assert sys.path[0] == str(tmp_path)
    with pytest.raises(UserWarning):
        warnings.warn("strict", stacklevel=1)
    monkeypatch.setattr(np, "patched", True, raising=False)


def test_nothing_of_that_is_left():
    assert "SET_BY_A_FIXTURE" not in os.environ
    assert not hasattr(np, "patched")


@distributed_fixture(2)
async def checkpoint(group, tmp_path):
    path = tmp_path / f"{group.rank}.npy"
    np.save(path, await group.allreduce(np.full(2, group.rank + 1)))
    return path


@pytest.mark.world_size(1)
def test_one_rank_reads_what_two_wrote(checkpoint, group):
    assert group.world_size == 1
    assert [np.load(path).tolist() for path in checkpoint] == [[3, 3], [3, 3]]


class TestFixtureInAClass:
    factor = 10

    @distributed_fixture(3)
    def scaled(self, group):
        return group.rank * self.factor

    def test_it_gets_its_instance(self, scaled):
        assert scaled == [0, 10, 20]
