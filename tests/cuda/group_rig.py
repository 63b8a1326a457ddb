"""Ranks in one simulated process, each with a GPU, on each pairing of host and CUDA backend."""

import functools
import importlib
import tempfile
import threading
import traceback
from contextlib import contextmanager

import numpy as np
import waiting
from simulator import jobs
from third_party import keep_only
from waiting import eventually, results

import aiocoll

# In the last, no backend moves host memory.
SETUPS = {
    "shm-nccl": {"cpu": "shm", "cuda": "nccl"},
    "shm-staged": {"cpu": "shm", "cuda": "shm"},
    "socket-nccl": {"cpu": "socket", "cuda": "nccl"},
    "socket-staged": {"cpu": "socket", "cuda": "socket"},
    "nccl-only": {"cpu": "nccl", "cuda": "nccl"},
}


def options_for(setup):
    keep_only(*(["nccl"] if setup == "nccl-only" else ["shm", "socket", "nccl"]))
    return {"backend": "auto" if setup == "nccl-only" else SETUPS[setup]}


@contextmanager
def ranks(devices, name="default", **options):
    """``devices`` has each rank's ``device=``, or is how many ranks have a GPU each."""
    devices = range(devices) if isinstance(devices, int) else devices
    with tempfile.TemporaryDirectory() as folder:
        given = {"world_size": len(devices), "address": f"ipc://{folder}/r", **options}
        joins = [aiocoll.join(name, rank=r, device=d, **given) for r, d in enumerate(devices)]
        for error in [failure(each) for each in joins]:
            if error:
                raise error
        groups = results(joins)
        try:
            yield groups
        finally:
            for group in groups:
                group.abort()
            results(group.close() for group in groups)


def on(device, values, dtype="float32"):
    import cupy

    with cupy.cuda.Device(device):
        return cupy.asarray(np.array(values, dtype))


def read(array):
    with array.device:
        return array.get().tolist()


def failure(future):
    return waiting.failure(future, (aiocoll.CollectiveError, ValueError))


def is_running(future):
    """Whether it has matched, and has not ended."""
    return any(owner is future and each.matched for owner, each in future._dispatcher.waiting())


def launching(futures):
    """A message of a larger group is otherwise matched only once its producer has finished."""
    futures = list(futures)
    for future in futures:
        if future._handoff is not None:
            future._handoff.add_done_callback(id)
    assert eventually(lambda: all(map(is_running, futures)))
    return futures


def cuda_threads():
    return [each for each in threading.enumerate() if each.name.startswith("aiocoll-cuda")]


def assert_usable(groups, devices=None):
    arrays = [on(device, [rank + 1]) for rank, device in enumerate(devices or range(len(groups)))]
    results(group.allreduce(array) for group, array in zip(groups, arrays, strict=True))
    assert list(map(read, arrays)) == [[sum(range(len(groups) + 1))]] * len(groups)


@functools.cache
def outcomes(scenarios, setup):
    """Runs the scenarios in one process. Each gives None, or the text of its failure."""
    names = [(each.__module__, each.__name__) for each in scenarios]
    return jobs.simulate(_run_all, 1, names, setup, devices=3, timeout=110)[0]


def _run_all(names, setup):
    found = {}
    for module, name in names:
        try:
            getattr(importlib.import_module(module), name)(setup, options_for(setup))
            found[name] = None
        except Exception:
            found[name] = traceback.format_exc()
    return found
