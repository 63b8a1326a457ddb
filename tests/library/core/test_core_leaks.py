"""Set AIOCOLL_TEST_CYCLES and AIOCOLL_TEST_OPERATIONS for a long run; -s shows the figures."""

import gc
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from internals.faults import log_over_network
from internals.probes import running_launchers
from waiting import eventually, failure

import aiocoll
from aiocoll.testing import Ranks, local_groups

CYCLES = int(os.environ.get("AIOCOLL_TEST_CYCLES", 60))
OPERATIONS = int(os.environ.get("AIOCOLL_TEST_OPERATIONS", 30_000))
BATCH = 500

pytestmark = pytest.mark.timeout(0)  # The jobs have their own, which grows with the counts.


def usage():
    time.sleep(0.3)  # Sockets and threads end a moment after their group.
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "blocks": sys.getallocatedblocks(),
        "KiB": pages * os.sysconf("SC_PAGE_SIZE") // 1024,
    }


def assert_flat(measured, blocks):
    for before, after in measured:
        print(before, after)
        assert after["descriptors"] <= before["descriptors"]
        assert after["threads"] <= before["threads"]
        assert after["blocks"] - before["blocks"] < blocks
        assert after["KiB"] - before["KiB"] < 4096


async def cycle(backend, count):
    async def run(count):
        for number in range(count):
            async with aiocoll.join(backend=backend) as group:
                group.recv(group.rank)
                await group.allreduce(np.ones(1), timeout=600 if number % 2 else None)

    await run(20)
    before = usage()
    await run(count)
    return before, usage()


def test_join_and_close_cycles_leak_nothing(backend):
    assert_flat(Ranks.run(cycle, 2, backend, CYCLES, timeout=60 + CYCLES / 5), blocks=1000)


async def operate(backend, count):
    async def run(start, count):
        for first in range(start, start + count, BATCH):
            keys = range(first, first + BATCH)[:: -1 if group.rank else 1]
            futures = [
                group.allreduce(np.ones(2), key=key, timeout=None if key % 4 else 600)
                for key in keys
            ]
            for future in futures:
                assert (await future)[0] == 2

    async with aiocoll.join(backend=backend) as group:
        await run(0, 10 * BATCH)
        before = usage()
        await run(10 * BATCH, count)
        after = usage()
        await group.barrier()
    return before, after


def test_keyed_operations_leak_nothing(backend):
    measured = Ranks.run(operate, 2, backend, OPERATIONS, timeout=60 + OPERATIONS / 2000)
    assert_flat(measured, blocks=2000)


def test_an_abort_lets_go_of_a_large_object_that_was_crossing_the_network(monkeypatch):
    log_over_network(monkeypatch)
    before = running_launchers()
    with local_groups(2, backend="zmq") as (sender, receiver):
        ends = sender.send_object(bytes(64 * 2**20), 1), receiver.recv_object(0)
        assert eventually(lambda: len(running_launchers() - before) > 2)
        sender.abort()
        assert all(isinstance(failure(each), aiocoll.CollectiveError) for each in ends)
    assert eventually(lambda: running_launchers() <= before)
