"""Publishing over MPI, and between simulated GPUs."""

import concurrent.futures.thread
import os
import tempfile

import pytest
from components import require
from mpirun import run_script
from simulator.jobs import simulate
from sync_rig import LARGE, check, state

import aiocoll
from aiocoll.weights import Publisher, Subscriber


def test_on_mpi(tmp_path):
    require("mpi")
    assert run_script(__file__, 3, tmp_path).count("has 1") == 2


def publish_on_mpi():
    options = {"address": os.environ["AIOCOLL_ADDRESS"], "backend": "mpi"}
    with aiocoll.join(backend="mpi") as world:
        if world.rank == 0:
            with Publisher("policy", **options) as publisher:
                publisher.wait_subscribers(2).wait()
                assert len(publisher.publish(state(1, LARGE), version=1).wait()) == 2
        else:
            with Subscriber("policy", like=state(0, LARGE), **options) as updates:
                print(f"has {check(1, next(updates).state, LARGE)}")  # One write, or they mix.
        world.barrier().wait()


def publish_between_gpus():
    import cupy

    concurrent.futures.thread._python_exit()  # As when the main thread has returned.

    def on(device, version):
        with cupy.cuda.Device(device):
            return {name: cupy.asarray(array) for name, array in state(version).items()}

    with (
        tempfile.TemporaryDirectory() as folder,
        Publisher("policy", address=(address := f"ipc://{folder}/r")) as publisher,
        Subscriber("policy", address=address, like=on(1, 0)) as on_gpu,
        Subscriber("policy", address=address, like=state(0)) as on_host,
    ):
        publisher.wait_subscribers(2).wait()
        with cupy.cuda.Device(0), cupy.cuda.Stream(non_blocking=True):
            publisher.publish(on(0, 1), version=1).wait()
        got = next(on_gpu).state
        check(1, {name: array.get() for name, array in got.items()})
        return check(1, next(on_host).state), got["weight"].device.id


@pytest.mark.usefixtures("forked_ranks")
def test_from_one_gpu_to_another_and_to_the_host():
    assert simulate(publish_between_gpus, 1, devices=2) == [(1, 1)]


if __name__ == "__main__":
    publish_on_mpi()
