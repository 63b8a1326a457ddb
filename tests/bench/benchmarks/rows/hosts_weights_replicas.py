"""An update of 500 MB to four replicas against one, with a host for each party at 1 Gbit/s."""

from benchmarks.harness import Bench, median_ms, median_ratio
from benchmarks.report import Row, Target
from benchmarks.weight_sync import Party

RANKS = 10
HOSTS = (0, 0, 1, 1, 2, 2, 3, 3, 4, 4)
RATE = "1gbit"
RATIO = "times as long"


async def measure(bench: Bench):
    party = Party(bench)
    async with party.publishing(1) as to_one, party.publishing(4) as to_four:
        times = await party.interleave({"one": to_one, "four": to_four}, 3)
    figures = {f"{name} (ms)": median_ms(each) for name, each in times.items()}
    figures[RATIO] = median_ratio(times["four"], times["one"])
    yield Row("four replicas against one", figures, Target(RATIO, at_most=1.5))
