"""Large calls cost work in proportion to their size, and leave the event loop its turns."""

import collections
import itertools
import random
import sys
import threading

import numpy as np
import pytest
from waiting import results

from aiocoll import _native
from aiocoll._arrays import adapter
from aiocoll._arrays.fusion import bundle
from aiocoll.testing import Ranks


def adapt(given, name):
    return adapter.adapt(given, name, "numpy")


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
def test_fusing_views_costs_the_same_for_each(name):
    few, many = (
        python_calls(lambda views=views: bundle(views, adapt, writable=True))
        for views in map(VIEWS[name], (100, 800))
    )
    assert many < 9 * few


def test_shared_memory_is_found_among_any_views():
    rng = random.Random(0)
    block = np.zeros(240)

    def view(shape):
        cuts = (sorted(rng.sample(range(n + 1), 2)) for n in shape)
        part = block.reshape(shape)[tuple(slice(*cut, rng.randint(1, 4)) for cut in cuts)]
        return rng.choice([part, part.T, part[::-1]])

    for _ in range(1500):
        shapes = rng.sample([(240,), (12, 20), (20, 12), (4, 5, 12), (6, 4, 10)], 2)
        views = [view(rng.choice(shapes)) for _ in range(rng.randint(2, 5))]
        shared = any(itertools.starmap(np.shares_memory, itertools.combinations(views, 2)))
        try:
            kept = [each.data for each in bundle(views, adapt, writable=True).arrays]
        except ValueError:
            assert shared
        else:
            assert (len(kept) < len(views)) == shared
            assert not any(itertools.starmap(np.shares_memory, itertools.combinations(kept, 2)))


Point = collections.namedtuple("Point", "x y")


def records(n):
    return [{"id": i, "name": "é", "at": Point(0.5, -i), "tags": [None, b""]} for i in range(n)]


def test_no_python_runs_for_each_record_that_is_sent(ranks):
    first, second = ranks(2)
    value, sent = records(20_000), []
    assert python_calls(lambda: sent.append(first.send_object(value, 1))) < 2000
    assert results([*sent, second.recv_object(0)])[1] == value


def test_a_large_object_is_decoded_in_pieces_on_another_thread(ranks, monkeypatch):
    first, second = ranks(2)
    decode, pieces = _native.decode_some, []

    def counting(*args):
        pieces.append((decode(*args), threading.get_ident()))
        return pieces[-1][0]

    monkeypatch.setattr(_native, "decode_some", counting)
    value = dict(enumerate(records(20_000)))
    assert results([first.broadcast_object(value), second.broadcast_object(None)])[1] == value
    assert max(size for size, _ in pieces) < sum(size for size, _ in pieces) / 3
    assert threading.get_ident() not in {thread for _, thread in pieces}


def test_damaged_objects_are_errors():
    rng = random.Random(0)
    sound = _native.encode_object([records(3), {(1, 2): 2**62}], None, {}, [], 1000, 8)
    for _ in range(5000):
        damaged = sound[: rng.randint(1, len(sound))]
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            used = _native.decode_some(memoryview(damaged), [], bytes, slice)
        except (ValueError, TypeError):
            continue
        assert used == len(damaged)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux preloads")
@pytest.mark.parametrize(
    "load",
    [
        "from aiocoll._arrays.libraries import import_quietly; import_quietly('torch')",
        "from aiocoll_gloo import GlooBackend as B; B(types.SimpleNamespace(rank=0, world_size=2))",
    ],
    ids=["receiving a tensor", "opening gloo"],
)
def test_torchs_library_is_loaded_before_its_import_takes_the_gil(load):
    source = f"""
        import os, sys, types
        def look(event, args):
            if event == "exec" and args[0].co_filename.endswith("/torch/__init__.py"):
                print("libtorch_cpu" in open("/proc/self/maps").read(), flush=True)
                os._exit(0)
        sys.addaudithook(look)
        {load}
    """
    assert Ranks.run(source, 1) == ["True\n"]
