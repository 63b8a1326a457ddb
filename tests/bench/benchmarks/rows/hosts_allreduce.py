"""Float32 sum allreduce in place between 2 hosts; "vs" is how many times faster aiocoll is.

The hosts are network namespaces, and aiocoll has a token. Its peers block, and do not encrypt:
torch's Gloo, and Open MPI over TCP.
"""

from benchmarks.contenders import awaited, on_mpi, on_torch
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, compare
from benchmarks.report import Point, Row, Target, size_name

RANKS = 2
HOSTS = (0, 1)
SPEED_AGAINST_TORCH = {8: 4, 2**10: 10, 2**16: 4, 2**20: None, 2**24: None}
TORCH, MPI = "torch Gloo", "Open MPI"


async def measure(bench: Bench):
    async with bench.join("gloo") as gloo, bench.join("ucc") as ucc:
        groups = {"Gloo": gloo, "UCC": ucc}
        for size, speed in SPEED_AGAINST_TORCH.items():
            data = Doubling.of_size(bench.group, size)
            contenders = [awaited(group, data.t, name) for name, group in groups.items()]
            contenders += [on_torch(bench, data.t, TORCH), on_mpi(bench, data.t, MPI)]
            times = await bench.interleave(contenders, data.prepare, data.check, data.most_calls)
            target = Target(f"vs {TORCH}", at_least=speed) if speed else None
            for name in groups:
                figures = compare({"aiocoll": times[name], TORCH: times[TORCH], MPI: times[MPI]})
                point = Point(f"Float32 allreduce between 2 hosts, with aiocoll on {name}", size)
                yield Row(f"{size_name(size)} on {name}", figures, target, point)
