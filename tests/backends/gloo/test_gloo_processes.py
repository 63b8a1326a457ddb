"""Gloo with frozen peers, forks and exits."""

import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from components import require
from forking import forked_programs

import aiocoll
from aiocoll.testing import Ranks

require("gloo")


def test_asking_whether_it_can_run_loads_no_torch():
    script = (
        "import sys, aiocoll; assert aiocoll.backends()['gloo'].available;"
        "aiocoll.join(backend='gloo').wait().barrier().wait(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def beside_a_frozen_rank():
    brief, *patient = [
        aiocoll.join(name, backend="gloo", heartbeat_timeout=seconds).wait()
        for name, seconds in [("brief", 3), ("closed", 600), ("left open", 600)]
    ]
    # Rank 1 calls before it is frozen, so that rank 0's calls match, and wait inside Gloo.
    if brief.rank == 0:
        Ranks.report("ready")
        Ranks.hear("frozen")
    lost, closed, _ = [group.allreduce(np.ones(2**20)) for group in (brief, *patient)]
    Ranks.report("ready")
    with pytest.raises(aiocoll.PeerLostError) as caught:
        lost.wait(30)
    for group in brief, patient[0]:
        group.close(timeout=0.1).wait(30)
    assert isinstance(closed.exception(), aiocoll.GroupClosedError)
    while sum(thread.name == "aiocoll-gloo" for thread in threading.enumerate()) > 2:
        time.sleep(0.01)  # Only those of the open group may remain.
    return list(caught.value.ranks)


@pytest.mark.usefixtures("forked_with_torch")
def test_a_frozen_rank_hangs_neither_a_future_nor_close_nor_exit():
    with Ranks(beside_a_frozen_rank, 2) as job:
        job.expect("ready")
        job.stop(1)
        job.tell("frozen")
        assert job.results([0]) == [[1]]
        assert "terminate" not in job.stderr(0)


FORKING = """
    import os, socket, sys, numpy as np, aiocoll

    def tcp_sockets():
        with open("/proc/self/net/tcp") as table:
            inodes = {f"socket:[{line.split()[9]}]" for line in table}
        paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        return sum(os.path.exists(path) and os.readlink(path) in inodes for path in paths)

    own = socket.create_server(("127.0.0.1", 0))
    group = aiocoll.join(backend="gloo").wait()
    pending = group.allreduce(np.ones(1)) if group.rank == 0 else None
    if (child := os.fork()) == 0:
        sys.exit(tcp_sockets())  # A full exit, with its handlers and destructors.
    kept = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    group.barrier(key="forked").wait(30)
    print(kept, (pending or group.allreduce(np.ones(1))).wait(30))
    group.close().wait(30)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_forked_child_keeps_only_the_users_socket_and_harms_nothing():
    with forked_programs(torch=True):
        assert Ranks.run(FORKING, 2) == ["1 [2.]\n"] * 2


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 7 * 2**30,
    reason="needs 7 GiB of memory",
)
@pytest.mark.world_size(2, backend="gloo")
@pytest.mark.usefixtures("forked_with_torch")
def test_more_than_two_gibibytes(group):
    t = np.full(2**31 + 9, group.rank + 1, "u1")
    t[-1] = 10
    group.allreduce(t).wait()
    assert (t[:-1].min(), t[:-1].max(), t[-1]) == (3, 3, 20)
    t += group.rank
    group.broadcast(t, 1).wait()
    assert (t[:-1].min(), t[:-1].max(), t[-1]) == (4, 4, 21)


EXITING = """
    import os, sys, threading, time, aiocoll, torch
    from aiocoll_gloo import GlooBackend

    def announced(engine, context, open_engine=GlooBackend.__init__):
        opening.set()
        open_engine(engine, context)

    GlooBackend.__init__, opening = announced, threading.Event()
    for step in range(8):
        if os.fork() == 0:  # Spares each try the import of torch.
            address = os.environ["AIOCOLL_ADDRESS"].replace("file://", "ipc://") + f".{step}"
            place = {"world_size": 3, "address": address, "backend": "gloo"}
            joins = [aiocoll.join(rank=rank, **place) for rank in range(3)]
            opening.wait()
            time.sleep(step * 0.003)
            sys.exit()
        print(os.wait()[1], flush=True)
"""


def test_exiting_while_gloo_opens_does_not_crash():
    assert Ranks.run(EXITING, 1, timeout=110) == ["0\n" * 8]


EXITING_IN_THE_EXCHANGE = """
    import gc, threading, time, aiocoll
    from aiocoll.backend import Context
    from aiocoll_gloo import GlooBackend

    def exchange(data):
        entered.set()
        while True:  # Asks for the GIL again and again, as a thread does whose answer has come.
            time.sleep(0.001)

    class Slow:
        def __del__(self, sleep=time.sleep):
            sum(range(10**7))  # Python ends the thread while this one holds the GIL,
            sleep(0.1)  # or else while it does not.

    entered = threading.Event()
    place = Context(rank=0, world_size=2, hosts=[b""] * 2, address="127.0.0.1", exchange=exchange)
    threading.Thread(target=GlooBackend, args=[place], daemon=True).start()
    entered.wait()
    gc.disable()
    slow = Slow()
    slow.cycle = slow
    del slow
"""


def test_an_exit_may_end_the_thread_that_trades_addresses():
    assert Ranks.run(EXITING_IN_THE_EXCHANGE, 1, timeout=110) == [""]
