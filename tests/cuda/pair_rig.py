"""Two ranks in one process, on a simulated GPU each."""

import contextlib
import functools
import importlib
import itertools
import os
import traceback

import numpy as np
import pytest
import simulator

import aiocoll
from aiocoll.testing import Ranks

PATIENCE = 60
OPTIONS = {"libraries": ("cupy", "torch"), "devices": 2}
_pairs = itertools.count()


@contextlib.contextmanager
def pair(backend="nccl", ordinals=(0, 1)):
    address = f"{os.environ['AIOCOLL_ADDRESS']}.{next(_pairs)}"
    options = {"world_size": 2, "address": address, "backend": {"cpu": "shm", "cuda": backend}}
    joins = [aiocoll.join(rank=r, device=f"cuda:{ordinals[r]}", **options) for r in range(2)]
    groups = [each.wait() for each in joins]
    try:
        yield groups
    finally:
        for closing in [group.close() for group in groups]:
            closing.wait(PATIENCE)


def upload(values, ordinal, library="cupy"):
    if library == "torch":
        import torch

        return torch.tensor(np.asarray(values), device=f"cuda:{ordinal}")
    import cupy

    with cupy.cuda.Device(ordinal):
        return cupy.array(values)


def download(array):
    return getattr(array, "array", array)._read()


def together(groups, call):
    """Each rank's result of ``call(group)``."""
    return [future.wait(PATIENCE) for future in [call(group) for group in groups]]


def in_one_process(*scenarios, **options):
    """A test that has a case for each scenario. They run in this order, and share a start-up.

    Each is given a `pytest.MonkeyPatch`.
    """
    names = [each.__name__ for each in scenarios]

    @functools.cache
    def failures():
        env = simulator.environment(**OPTIONS | options)
        return Ranks.run(_run_each, 1, scenarios[0].__module__, names, env=env, timeout=300)[0]

    @pytest.mark.parametrize("name", names)
    def test(name):
        assert not failures()[name], failures()[name]

    return test


def _run_each(module, names):
    failures = {}
    for name in names:
        before, found = len(simulator.violations()), []
        try:
            with pytest.MonkeyPatch.context() as patch:
                getattr(importlib.import_module(module), name)(patch)
        except (Exception, pytest.fail.Exception):
            found.append(traceback.format_exc())
        failures[name] = "\n".join(found + simulator.violations()[before:])
    return failures
