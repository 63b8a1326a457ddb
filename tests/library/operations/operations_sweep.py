"""Every operation against NumPy on 3 ranks, with and without the bypass, around each size limit."""

import os
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
from internals.faults import before
from internals.reference import cases, compare

import aiocoll
from aiocoll.testing import local_groups

KIB = 1024
SIZE = 3
MIB = KIB * KIB
# By the number of hosts, the most bytes that travel in the log. First for most calls; then for a
# message on one host, and for an allgather between two.
INLINED = {1: (8 * KIB // SIZE, 4 * KIB), 2: (64 * KIB, 256 * KIB // SIZE**2)}
# The rest are cut block by block, with one block for each rank.
CUT_AS_ONE = cases.allreduce, cases.reduce, cases.broadcast, cases.send
# These have three arrays, so slices end inside one.
LISTS = cases.allreduce_list, cases.broadcast_list, cases.objects


def sweep(backend, hosts, in_process=False):
    """In one rank of a job, or with ``in_process`` for all the ranks."""
    for bypass in True, False:
        with joined(backend, bypass, in_process) as groups:
            for index, case in enumerate(cases.CASES):
                for seed in range(3):
                    compare(groups, case, 1000 * bypass + 10 * index + seed)
                around_the_inline_limits(groups, case, hosts)
                around_a_slice(groups, case, slice_bytes(backend), bypass)
            if backend != "shm":
                the_limits_are_as_stated(groups, INLINED[hosts][0], slice_bytes(backend), bypass)


@contextmanager
def joined(backend, bypass, in_process):
    with mock.patch.dict(os.environ, AIOCOLL_BYPASS=str(int(bypass))):
        if in_process:
            with local_groups(SIZE, backend=backend) as groups:
                yield groups
        else:
            with aiocoll.join(f"bypass-{bypass}", backend=backend) as group:
                yield [group]
                group.barrier().wait(60)


def slice_bytes(backend):
    return 16 * MIB if backend == "shm" else 4 * MIB


def around_the_inline_limits(groups, case, hosts):
    # An input with a block for each rank reaches the first limit sooner.
    for limit in *INLINED[hosts], INLINED[hosts][0] // SIZE:
        for size in limit, limit + 1:
            compare(groups, case, size, dtype="uint8", shape=(size,), layout="plain")


def around_a_slice(groups, case, most, bypass):
    """An element is left over for a second slice. Large arrays are slow, so few take both sides."""
    count = (most if case in (*CUT_AS_ONE, *LISTS) else most // SIZE // 64 * 64) // 8
    if case in LISTS:
        count //= 2
    if bypass:
        compare(groups, case, count, dtype="int64", shape=(count + 1,), layout="plain")
    if case in (cases.allreduce, cases.alltoall, cases.send, cases.objects):
        compare(groups, case, 0, dtype="int64", shape=(count + (not bypass),), layout="plain")


def the_limits_are_as_stated(groups, inlined, most, bypass):
    """If a limit moved, or the bypass stayed on, the sizes above would no longer test anything."""
    expected = {1: not bypass, inlined: not bypass, inlined + 1: 1, most: 1, most + 1: 2}
    launched = []
    for size, slices in expected.items():
        launched.clear()
        with pytest.MonkeyPatch.context() as patch:
            before(patch, "launching a slice", lambda *_: launched.append(None))
            compare(groups, cases.broadcast, 0, dtype="uint8", shape=(size,), layout="plain")
        assert len(launched) == slices * len(groups), f"slices of {size} bytes"


if __name__ == "__main__":
    sweep(sys.argv[1], int(sys.argv[2]))
    print("rank finished")
