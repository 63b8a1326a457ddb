"""A message for which the receiver has no memory fails one receive, and no more."""

import resource
import sys
import time

import anyio
import numpy as np
import psutil
import pytest
from waiting import PATIENCE, eventually, failure, results

from aiocoll import BackendError, WithdrawnError
from aiocoll.testing import Ranks, local_groups

LARGE = 256 << 20


async def receive_too_much(backend):
    large = np.zeros(LARGE, np.uint8)
    with local_groups(2, backend=backend) as (sender, receiver):
        results([sender.send(large[: 8 << 20], 1), receiver.recv(0)])  # Its threads now run.
        most = psutil.Process().memory_info().vms + LARGE // 2
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        for has_ended in False, True:
            sends = [sender.send(large, 1), sender.send(np.array(2), 1)]
            cancelled = receiver.recv(None)
            assert not has_ended or eventually(cancelled.done)
            time.sleep(0.002)  # So that even a finished future lets the cancellation in.
            with anyio.CancelScope() as scope:
                scope.cancel()
                await cancelled
            error = failure(receiver.recv(0))
            assert isinstance(error, BackendError) and "no memory for the message" in str(error)
            assert isinstance(failure(cancelled), WithdrawnError)
            assert receiver.recv(0).wait(PATIENCE) == 2 and results(sends) == [None, None]


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("backend", ["shm", "zmq"])
def test_a_cancelled_receive_leaves_its_lack_of_memory_to_the_next(backend, forked_ranks):
    with Ranks(receive_too_much, 1, backend) as job:
        job.results()
        assert "nobody read" not in job.stderr(0)
