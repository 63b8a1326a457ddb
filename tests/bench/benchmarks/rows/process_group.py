"""torch.distributed.all_reduce of float32, 2 ranks: the "aiocoll" backend against "gloo"."""

from benchmarks.contenders import on_torch
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, compare
from benchmarks.report import Row, Target, size_name

RANKS = 2
LEAST_SPEEDUP = {8: 20, 2**10: 20, 2**16: 20, 2**20: 20, 2**24: 4}


async def measure(bench: Bench):
    async for row in against_gloo(bench, LEAST_SPEEDUP):
        yield row


async def against_gloo(bench: Bench, least_speedup: dict[int, float]):
    import aiocoll.torch  # noqa: F401

    dist = bench.gloo
    groups = {"aiocoll": dist.new_group(backend="aiocoll"), "gloo": dist.group.WORLD}
    for size, least in least_speedup.items():
        data = Doubling.of_size(bench.group, size)
        contenders = [on_torch(bench, data.t, name, group) for name, group in groups.items()]
        times = await bench.interleave(contenders, data.prepare, data.check, data.most_calls)
        yield Row(size_name(size), compare(times), Target("vs gloo", at_least=least))
    dist.destroy_process_group(groups["aiocoll"])
