"""Time from the SIGKILL of one of 4 ranks, on the slowest survivor, with the default heartbeat.

"raised": it has caught a PeerLostError that names the victim. "recovered": it has also shrunk the
group and finished an allreduce in the new one. The survivors are either waiting for the victim in
an allreduce, or running 16 MiB allreduces with it back to back.
"""

import asyncio
import random
import statistics
import time

import numpy as np

import aiocoll
from aiocoll.testing import Ranks
from benchmarks.harness import Bench
from benchmarks.report import Row, Target

# mpirun ends a job when a rank dies, so its one rank starts jobs of its own.
RANKS = 1
SIZE = 4
TARGETS = {"raised": Target("worst (ms)", below=100), "recovered": Target("worst (ms)", below=1000)}


async def survive(victim: int, copying: bool) -> dict[str, float]:
    """Gives times on the monotonic clock, which a host's processes share."""
    group = await aiocoll.join()
    t = np.zeros(2**22 if copying else 2, np.float32)
    await group.allreduce(t)
    Ranks.report("ready")
    if group.rank == victim and not copying:
        await asyncio.Event().wait()
    try:
        while True:
            await group.allreduce(t)
    except aiocoll.PeerLostError as error:
        raised = time.monotonic()
        assert error.ranks == (victim,)
    async with group.shrink() as group:
        total = await group.allreduce(np.ones(1))
        recovered = time.monotonic()
        assert total[0] == SIZE - 1
        await group.barrier()  # An exit would take a core from those still being timed.
    return {"raised": raised, "recovered": recovered}


def trial(victim: int, copying: bool) -> dict[str, float]:
    with Ranks(survive, SIZE, victim, copying) as job:
        job.expect("ready")
        time.sleep(random.uniform(0.1, 0.2))
        killed = time.monotonic()
        job.kill(victim)
        results = job.results([rank for rank in range(SIZE) if rank != victim])
    return {stage: (max(each[stage] for each in results) - killed) * 1e3 for stage in TARGETS}


async def measure(bench: Bench):
    cases = {
        f"rank {victim} killed, {'in mid-copy' if copying else 'waited for'}": [
            trial(victim, copying) for _ in range(1 if bench.quick else 10)
        ]
        for victim in (SIZE - 1, 0)
        for copying in (False, True)
    }
    for stage, target in TARGETS.items():
        for case, trials in cases.items():
            times = [each[stage] for each in trials]
            figures = {"median (ms)": statistics.median(times), "worst (ms)": max(times)}
            yield Row(f"{stage}: {case}", figures, target)
