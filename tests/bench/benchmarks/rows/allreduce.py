"""Float32 sum allreduce in place, 2 ranks, NumPy; "vs" is how many times faster aiocoll is.

Each call's input is what the one before has written. For the last ratio, the rank writes it anew.
"""

from benchmarks.changing import MOST_CALLS
from benchmarks.contenders import awaited, on_mpi, on_torch
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, compare
from benchmarks.report import Point, Row, Target, size_name

RANKS = 2
SPEED_AGAINST_MPI = {8: 1, 2**10: 1, 2**16: 2.5, 2**20: 1.5, 2**24: 1.5, 2**27: 3.5}
CHART = "Float32 allreduce on 2 ranks, NumPy arrays"


async def measure(bench: Bench):
    for size, speed in SPEED_AGAINST_MPI.items():
        if bench.quick and size > 2**24:
            continue
        data = Doubling.of_size(bench.group, size)
        t = data.t
        contenders = [awaited(bench.group, t), on_mpi(bench, t), on_torch(bench, t, "Gloo")]
        times = await bench.interleave(contenders, data.prepare, data.check, data.most_calls)
        figures = compare(times) | {"vs mpi4py, input written": await written(bench, data)}
        target = Target("vs mpi4py", at_least=speed)
        yield Row(size_name(size), figures, target, Point(CHART, size))


async def written(bench: Bench, data: Doubling) -> float:
    contenders = [awaited(bench.group, data.t), on_mpi(bench, data.t)]
    times = await bench.interleave(
        contenders, data.prepare, lambda calls: data.check(1), MOST_CALLS, data.prepare, singly=True
    )
    return compare(times)["vs mpi4py"]
