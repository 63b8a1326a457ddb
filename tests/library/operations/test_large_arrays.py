import os
import time
from contextlib import suppress

import numpy as np
import pytest
from waiting import PATIENCE, results

import aiocoll

MIB = 2**20


def test_more_than_2_to_the_31_bytes(ranks):
    first, second = ranks(2)
    size = 2**31 + 4099
    marks = [0, 2**30, 2**31 - 1, 2**31, size - 1]
    # Pages that are only read take no memory, so only the root's array costs any.
    ours, theirs = np.zeros(size, np.uint8), np.zeros(size, np.uint8)
    ours[marks], theirs[marks] = 10, [1, 2, 3, 4, 5]
    results([first.reduce(ours), second.reduce(theirs)])
    assert ours[marks].tolist() == [11, 12, 13, 14, 15]
    results([first.recv(1, out=ours), second.send(theirs, 0)])
    assert ours[marks].tolist() == [1, 2, 3, 4, 5]
    assert np.count_nonzero(ours) == len(marks)


@pytest.mark.parametrize("n", [1, 3])
def test_shared_memory_is_bounded_and_leaves_nothing(job, backend, n):
    if backend != "shm":
        pytest.skip("only shm promises this")
    source = """
        def mapped():
            rows = [line.split() for line in open("/proc/self/maps")]
            return [row for row in rows if row[1].endswith("s") and row[4] != "0"]

        t = np.ones(6 * 2**20)
        group.allreduce(t).wait()
        group.alltoall(t).wait()
        assert t[-1] == group.world_size
        spans = [[int(end, 16) for end in row[0].split("-")] for row in mapped()]
        print("mapped", sum(end - begin for begin, end in spans))
        for row in mapped():
            print("file", row[5])
    """
    before = set(os.listdir("/dev/shm"))
    lines = [line.split() for line in job(n, source).splitlines()]
    sizes = [int(words[-1]) for words in lines if "mapped" in words]
    assert len(sizes) == n and all(0 < size <= n * 8 * MIB for size in sizes)
    # Other programs use the folder too, so only names that can be this job's count.
    files = {os.path.basename(words[-1]) for words in lines if "file" in words}
    new = set(os.listdir("/dev/shm")) - before
    assert not [name for name in new if name in files or "aiocoll" in name]


@pytest.mark.parametrize("n", [2, 3])
def test_large_exchanges_before_and_after_ranks_may_read_each_other(job, n):
    job(
        n,
        """
        import ctypes, os

        def block(rank, to, count):
            return np.arange(count, dtype=np.int32) * 16 + rank * 4 + to

        def exchange(count):
            me, everyone = group.rank, range(group.world_size)
            got = group.alltoall(np.stack([block(me, to, count) for to in everyone])).wait()
            assert np.array_equal(got, [block(rank, me, count) for rank in everyone])
            got = group.allgather(block(me, 0, count)).wait()
            assert np.array_equal(got, [block(rank, 0, count) for rank in everyone])
            got = group.allgatherv(block(me, 0, count - 70_001 * me)).wait()
            for rank in everyone:
                assert np.array_equal(got[rank], block(rank, 0, count - 70_001 * rank))

        exchange(700_003)
        exchange(1_500_001)
        user = os.geteuid()
        if user == 0:
            os.seteuid(65534)  # Root may read any process.
        assert ctypes.CDLL(None).prctl(4, 0, 0, 0, 0) == 0  # PR_SET_DUMPABLE
        exchange(1_500_001)
        exchange(700_003)
        os.seteuid(user)
        """,
    )


def test_memory_that_is_reused_after_an_abort_never_passes_for_a_result(ranks):
    ours, theirs, out = (np.ones(4 * MIB, np.float32) for _ in range(3))
    for delay in range(12):
        first, second = ranks(2)
        theirs[:] = 1
        future, aborted = first.alltoall(ours, out=out), second.alltoall(theirs, out=out.copy())
        time.sleep(delay * 0.0004)
        second.abort()
        with suppress(aiocoll.GroupClosedError):
            aborted.wait(PATIENCE)
        theirs[:] = -1
        try:
            assert future.wait(PATIENCE).min() == 1
        except aiocoll.PeerLostError as error:
            assert list(error.ranks) == [1]
