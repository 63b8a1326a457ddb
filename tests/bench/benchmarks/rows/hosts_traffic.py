"""Bytes on the bridge for one 8 B allreduce, with one rank on each host.

Headers, acknowledgements and heartbeats count. On n hosts, any allreduce takes n - 1 messages in
and as many out, so traffic that grows as the hosts do is the same for each host after the first.
"""

import os
import secrets

import numpy as np
from hosts import Hosts

import aiocoll
from aiocoll.testing import Ranks
from benchmarks.harness import Bench
from benchmarks.report import Row, Target

# Its one rank starts a job of its own.
RANKS = 1
SIZES = 4, 8, 16, 32
PORT = 29500
GROWTH = f"against {SIZES[0]} hosts"


async def sum_in_each_group(ip: str, sizes: tuple[int, ...], calls: int) -> None:
    """The groups are of the first ranks, one after the other."""
    rank = int(os.environ["AIOCOLL_RANK"])
    Ranks.report("started")
    for size in (size for size in sizes if rank < size):
        Ranks.hear(f"join {size}")
        async with aiocoll.join(world_size=size, address=f"{ip}:{PORT + size}") as group:
            await group.barrier()
            Ranks.report(f"joined {size}")
            Ranks.hear(f"sum {size}")
            for _ in range(calls):
                assert await group.allreduce(np.ones(1)) == size
            Ranks.report(f"summed {size}")
            Ranks.hear(f"close {size}")
        Ranks.report(f"closed {size}")


def bytes_for_a_call(sizes: tuple[int, ...], calls: int) -> dict[int, float]:
    found, env = {}, {"AIOCOLL_TOKEN": secrets.token_hex(16)}
    with Hosts(sizes[-1]) as hosts:
        arguments = range(sizes[-1]), hosts.ips[0], sizes, calls
        with hosts.ranks(sum_in_each_group, *arguments, env=env, timeout=300) as job:
            job.expect("started")
            for size in sizes:
                job.tell(f"join {size}")
                job.expect(f"joined {size}", range(size))
                before = hosts.bytes_carried()
                job.tell(f"sum {size}")
                job.expect(f"summed {size}", range(size))
                found[size] = (hosts.bytes_carried() - before) / calls
                job.tell(f"close {size}")
                job.expect(f"closed {size}", range(size))
            job.results()
    return found


async def measure(bench: Bench):
    totals = bytes_for_a_call(*((SIZES[:2], 50) if bench.quick else (SIZES, 500)))
    least = totals[SIZES[0]] / (SIZES[0] - 1)
    for size, total in totals.items():
        figures = {
            "total (B)": total,
            "per host (B)": total / size,
            "per host after the first (B)": total / (size - 1),
            GROWTH: total / (size - 1) / least,
        }
        # The margin is for TCP's acknowledgements, whose number depends on timing.
        yield Row(
            f"{size} hosts", figures, Target(GROWTH, at_most=1.1) if size > SIZES[0] else None
        )
