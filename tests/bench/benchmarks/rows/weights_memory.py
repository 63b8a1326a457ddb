"""Memory that three updates add to a rank, beyond the updates' own arrays, on one host.

It is from before the publisher and the subscribers are made to the kernel's high-water mark of
resident memory, shared pages included. A replica keeps each update until it has the next, so its
own arrays are those of two. The larger state needs 12 GB.
"""

from benchmarks.harness import Bench
from benchmarks.report import Row, Target
from benchmarks.rows.memory import reset_peak, status_mib
from benchmarks.weight_sync import SIZE, TEN_TIMES, Party

RANKS = 6
WORST = "worst (MiB)"


async def growth(bench: Bench, size: tuple[int, int], replicas: int) -> dict[str, float]:
    party = Party(bench, size)
    await party.next_version()
    before = reset_peak()
    async with party.publishing(replicas) as publish:
        for _ in range(3):
            await party.next_version()
            received = await publish()
        extra = status_mib("VmHWM") - before - 2 * sum(t.nbytes for t in received.values()) / 2**20
        await bench.group.barrier()
    party.check(received)
    extras = await bench.group.allgather_object(extra)
    return {"trainer (MiB)": max(extras[:2]), "replica (MiB)": max(extras[2 : 2 + 2 * replicas])}


async def measure(bench: Bench):
    for case, size, replicas in ("500 MB, two replicas", SIZE, 2), ("5 GB, one", TEN_TIMES, 1):
        figures = await growth(bench, size, replicas)
        yield Row(case, figures | {WORST: max(figures.values())}, Target(WORST, at_most=128))
