"""CUDA arrays on host backends, through the public API and between processes."""

import numpy as np
import pytest
from components import require
from simulator.jobs import SimulatedRanks

import aiocoll
from aiocoll._cuda.memory import SLAB_BYTES
from aiocoll.testing import Ranks


def staged(backend, check):
    import cupy

    with aiocoll.join(backend=backend, device="cuda:0", check=check) as group:
        rank, other = group.rank, 1 - group.rank
        values = np.random.default_rng(rank).normal(size=SLAB_BYTES // 4 + 1).astype("f4")
        on_device = group.allreduce(cupy.asarray(values))
        on_host = group.allreduce(values.copy())
        assert on_device.wait(30).get().tobytes() == on_host.wait(30).tobytes()
        sent = group.send(cupy.asarray(np.full(3, rank, "i2")), other)
        assert group.recv(other).wait(30).get().tolist() == [other] * 3
        sent.wait(30)
        return group.backends["cuda"]


@pytest.mark.parametrize(("backend", "check"), [("shm", True), ("gloo", False), ("ucc", True)])
def test_a_host_backend_serves_cuda_arrays_beside_host_ones(simulate, backend, check):
    if backend != "shm":
        require(backend)
    assert simulate(staged, 2, backend, check) == [backend] * 2


def loses_its_peer(backend):
    import cupy
    import simulator

    with aiocoll.join(backend=backend, device="cuda:0") as group:
        array = cupy.asarray(np.ones(9, "f4"))
        if group.rank:
            simulator.hold()
        future = group.allreduce(array)
        group.barrier().wait(30)
        Ranks.report("matched")
        with pytest.raises(aiocoll.PeerLostError) as caught:
            future.wait(30)
        Ranks.report("lost", list(caught.value.ranks))


@pytest.mark.parametrize("backend", ["shm", "ucc"])
def test_a_rank_that_dies_while_chunks_wait_for_it_is_named(backend):
    if backend != "shm":
        require(backend)
    with SimulatedRanks(loses_its_peer, 2, backend) as job:
        job.expect("matched")
        job.kill(1)
        assert job.expect("lost", [0]) == [[1]]
