"""Large calls cost work in proportion to their size, and leave the event loop its turns."""

import itertools
import random
import sys

import numpy as np
import pytest
from operations_helpers import PLANNED, records
from waiting import PATIENCE, failure, results

import aiocoll
from aiocoll.lowlevel import reserve_address
from aiocoll.testing import Ranks


def python_calls(work):
    """How many functions it calls on this thread, those in C included."""
    count = itertools.count()
    sys.setprofile(lambda *_: next(count))
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(count)


def columns(n):
    return list(np.ones((4, n)).T)


def with_their_matrix(n):
    matrix = np.ones((4, n))
    return [*matrix.T, matrix]


def halves_of_columns(n):
    matrix = np.ones((12, n))
    return [matrix[i :: 2 + j % 2, j] for j in range(n) for i in (0, 1)]


def inner_slices(n):
    block = np.ones((3, 4, 3, n // 4))
    return [block[:, i, :, j] for i in range(4) for j in range(n // 4)]


VIEWS = {
    "columns": columns,
    "columns of two matrices": lambda n: columns(n) + columns(n + 1),
    "each column twice": lambda n: columns(n) * 2,
    "reversed columns": lambda n: list(np.ones((4, n))[::-1, ::-1].T),
    "blocks of columns": lambda n: np.split(np.ones((4, 3 * n)), n, axis=1),
    "rows": lambda n: list(np.ones((n, 4))),
    "with their matrix": with_their_matrix,
    "halves of columns": halves_of_columns,
    "inner slices": inner_slices,
}


@pytest.mark.parametrize("name", VIEWS)
def test_fusing_views_costs_the_same_for_each(ranks, name):
    (group,), started = ranks(1), []
    few, many = (
        python_calls(lambda views=views: started.append(group.allreduce(views, **PLANNED)))
        for views in map(VIEWS[name], (100, 800))
    )
    results(started)
    assert few > 100 and many < 9 * few


def test_shared_memory_is_found_among_any_views(ranks):
    (group,), rng = ranks(1), random.Random(0)
    block = np.zeros(240)

    def view(shape):
        cuts = (sorted(rng.sample(range(n + 1), 2)) for n in shape)
        part = block.reshape(shape)[tuple(slice(*cut, rng.randint(1, 4)) for cut in cuts)]
        return rng.choice([part, part.T, part[::-1]])

    for _ in range(1500):
        shapes = rng.sample([(240,), (12, 20), (20, 12), (4, 5, 12), (6, 4, 10)], 2)
        views = [view(rng.choice(shapes)) for _ in range(rng.randint(2, 5))]
        shared = any(itertools.starmap(np.shares_memory, itertools.combinations(views, 2)))
        block[:], before = 0, group.stats().bytes
        for each in views:
            each[...] = 1
        try:
            group.allreduce(views).wait(PATIENCE)
        except ValueError:
            assert shared
        else:  # Each element has counted once.
            assert group.stats().bytes - before == block.sum() * block.itemsize


def test_no_python_runs_for_each_record_that_is_sent(ranks):
    first, second = ranks(2)
    value, sent = records(20_000), []
    assert python_calls(lambda: sent.append(first.send_object(value, 1))) < 2000
    assert results([*sent, second.recv_object(0)])[1] == value


AT_TORCHS_IMPORT = """
import os, sys, types, aiocoll
def look(event, args):
    if event == "exec" and args[0].co_filename.endswith("/torch/__init__.py"):
        print("libtorch_cpu" in open("/proc/self/maps").read(), flush=True)
        os._exit(0)
sys.addaudithook(look)
"""
preloads = pytest.mark.skipif(sys.platform != "linux", reason="only Linux preloads")


@preloads
def test_a_tensor_that_arrives_loads_torchs_library_before_its_import_takes_the_gil():
    torch = pytest.importorskip("torch")
    source = AT_TORCHS_IMPORT + "aiocoll.join(rank=1, world_size=2).wait().recv(0).wait()"
    with (
        reserve_address(None) as address,
        Ranks(source, 1, env={"AIOCOLL_ADDRESS": address, "AIOCOLL_TOKEN": "t"}) as job,
        aiocoll.join(rank=0, world_size=2, address=address, token="t") as group,
    ):
        failure(group.send(torch.ones(1), 1), aiocoll.PeerLostError)
        assert job.results() == ["True\n"]


@preloads
def test_so_does_opening_gloo():
    source = (
        "from aiocoll_gloo import GlooBackend as B; B(types.SimpleNamespace(rank=0, world_size=2))"
    )
    assert Ranks.run(AT_TORCHS_IMPORT + source, 1) == ["True\n"]
