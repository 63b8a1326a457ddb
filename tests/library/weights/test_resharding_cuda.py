"""Packing and unpacking on simulated GPUs. The simulator fails a test on any unordered access."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest
import simulator
from resharding_rig import Resharding
from simulator.jobs import simulate
from sync_rig import entered, gather

from aiocoll.lowlevel import reserve_address
from aiocoll.testing import local_groups
from aiocoll.weights import Publisher, Shard
from aiocoll.weights._boxes import Box
from aiocoll.weights._gpus import CupyCopier
from aiocoll.weights._packing import Snapshot
from aiocoll.weights._unpacking import Template

WHOLE = np.arange(600, dtype="f4").reshape(20, 30)


def on_own_streams(library):
    if library == "torch":
        import torch

        torch.cuda.set_device(1)
        trainer, server = torch.cuda.Stream(), torch.cuda.Stream()
        upload = lambda values: torch.tensor(values, device="cuda:1")  # noqa: E731
    else:
        import cupy

        cupy.cuda.Device(1).use()
        trainer, server = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        upload = cupy.asarray

    with server:
        tied = upload(np.zeros((20, 30), "f2"))
        part = Shard(upload(np.zeros((20, 7), "f8")), (20, 30), (0, 5))
        like = {"w": tied, "tied": tied, "part": part, "host": WHOLE, "step": upload(np.int64(0))}
        template = Template(like)

    def arrive(snapshot, stream):
        job = Resharding([snapshot], [template], 512)
        step = snapshot.read("step", Box.of(()))
        assert np.array_equal(snapshot.read("w", Box((2, 3), (9, 8))), WHOLE[2:9, 3:8] + step)
        return dict(job.stream()) if stream else job.update()

    copies = []
    with ThreadPoolExecutor(1) as worker:
        for step in range(4):
            with trainer:
                weight = upload(WHOLE.T.copy()).T
                state = dict.fromkeys(like, weight) | {"step": upload(np.int64(step))}
                simulator.delay(0.02, trainer, 1)
                weight += step
                snapshot = Snapshot(state)
            update = worker.submit(arrive, snapshot, step % 2).result()
            assert update["w"] is update["tied"] and update["w"].device == tied.device
            assert update["w"].dtype == tied.dtype and update["part"].offset == (0, 5)
            assert np.array_equal(update["host"], WHOLE + step)
            with server:
                # The update is dropped, and its memory free for the next, before these have run.
                simulator.delay(0.05, server, 1)
                copies.append([update["w"] * 1, update["part"].array * 1, update["step"] * 1])
            del update
    with server:
        for step, copy in enumerate(copies):
            expected = [(WHOLE + step).tolist(), (WHOLE + step)[:, 5:12].tolist(), step]
            assert [each.tolist() for each in copy] == expected
    return simulator.contexts()


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_copies_follow_the_users_streams_and_touch_no_other_gpu(library, forked_ranks):
    assert simulate(on_own_streams, 1, library, libraries=(library,)) == [[1]]


def first_uploads_together():
    import cupy

    def slowly(stream, *args, make=cupy.cuda.Stream.__init__, **options):
        time.sleep(next(delays))
        make(stream, *args, **options)

    def receive(server):
        with server:
            simulator.delay(0.3, server)
            cupy.empty(WHOLE.shape, "f4").fill(0)  # Its memory is the next array's.
            (copier := CupyCopier(0)).mark()
        array = copier.empty(WHOLE.shape, "f4")
        time.sleep(0.1)
        copier.upload(WHOLE, "float32", array, "float32")
        with server:
            return array.tolist()

    servers, delays = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)], iter([0.05, 0.1])
    with mock.patch.object(cupy.cuda.Stream, "__init__", slowly), ThreadPoolExecutor(2) as pool:
        return list(pool.map(receive, servers))


def test_first_uploads_from_two_threads_follow_the_users_streams(forked_ranks):
    assert simulate(first_uploads_together) == [[WHOLE.tolist()] * 2]


async def replicas_that_differ(address, libraries):
    import cupy
    import torch

    uploads = {"cupy": cupy.asarray, "torch": partial(torch.tensor, device="cuda"), "host": np.copy}
    held = {
        "large": np.arange(600_600, dtype="f4").reshape(600, 1001).T,
        "half": np.arange(9000).astype("f2"),
        "wide": np.arange(5000, dtype="c16"),
        "mask": np.arange(9000) % 2 == 0,
        "step": np.array(1),
    }
    changes = [
        ("large", (500, 300), 0.5),
        ("large", (-1, -1), 0.5),
        ("half", [1, 2], [2, 1]),
        ("half", [1, 2], [-1, -2]),
        ("wide", 7, 7 + 1j),
        ("mask", 4097, True),
        ("step", (), 1 + 2**62),
    ]
    async with (
        local_groups(2, "trainers") as groups,
        entered(*(Publisher("policy", address=address, group=it) for it in groups)) as publishers,
    ):

        async def publish(name, index, value):
            other = held | {name: held[name].copy()}
            other[name][index] = value
            calls = []
            for publisher, library, state in zip(publishers, libraries, (held, other), strict=True):
                state = {name: uploads[library](values) for name, values in state.items()}
                calls.append(publisher.publish(state, version=1))
            return await gather(*calls)

        with mock.patch.object(Snapshot, "read", autospec=True, side_effect=Snapshot.read) as read:
            assert await publish("step", (), 1) == [[], []]
        assert read.called == ("host" in libraries)
        assert await publish("half", 0, -0.0) == [[], []]
        for name, index, value in changes:
            for error in await publish(name, index, value):
                assert f"different values of {name!r}" in str(error), (name, index)


async def all_replicas_that_differ():
    for libraries in ("torch", "cupy"), ("cupy", "host"):
        with reserve_address(None) as address:
            await replicas_that_differ(address, libraries)


def test_trainers_compare_every_element_of_what_they_hold_on_gpus(forked_ranks):
    simulate(all_replicas_that_differ, 1, libraries=("torch", "cupy"))
