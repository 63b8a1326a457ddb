"""A served call that makes one 64 B allreduce on 2 ranks, against Ray's async actors.

Ray's driver sends the input to an actor for each shard, and sums their answers. With "one actor",
it holds the first shard itself, as rank 0 does. The second row's times are for each call.
"""

from contextlib import nullcontext
from functools import partial

from benchmarks import ray_peer
from benchmarks.harness import Bench, Contender, compare
from benchmarks.report import Row, Target

RANKS = 2
# How many tasks call at once, and how many calls each makes in a unit of work.
LOADS = {"one call at a time": (1, 10), "64 calls at a time": (64, 4)}


async def predict(scope, x):
    return await scope.allreduce(x * (scope.rank + 1))


async def measure(bench: Bench):
    calls = bench.group.rank == 0
    measured = []
    async with (
        ray_peer.started() if calls else nullcontext() as on_ray,
        bench.group.serve(predict) as service,
    ):
        for case, (tasks, each) in LOADS.items():

            async def repeat(run, units: int, tasks=tasks, each=each) -> None:
                if calls:
                    await run(tasks, each * units)

            runs = {
                "aiocoll": partial(ray_peer.make_calls, service.call),
                "Ray": lambda *load: on_ray(2, *load),
                "one actor": lambda *load: on_ray(1, *load),
            }
            contenders = [Contender(name, partial(repeat, run)) for name, run in runs.items()]
            # `make_calls` checks every result.
            times = await bench.interleave(contenders, lambda: None, lambda _: True, 1000)
            figures = compare({k: [t / (tasks * each) for t in v] for k, v in times.items()})
            figures["calls a second"] = 1e6 / figures["aiocoll (us)"]
            measured.append(Row(case, figures, Target("vs Ray", at_least=5)))
    for row in measured:
        yield row
