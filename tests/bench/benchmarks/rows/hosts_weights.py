"""An update of 301 tensors and 500 MB, from 2 trainers to two replicas of 2 ranks, at 1 Gbit/s.

Each party has a host. The usual method gathers each whole tensor, casts it, and broadcasts it over
torch's Gloo. The use of the trainers' link counts the state once, in bfloat16, without headers.
"""

import statistics

from benchmarks.harness import Bench
from benchmarks.report import Row, Target
from benchmarks.weight_sync import Party, against_the_usual_method

RANKS = 6
HOSTS = (0, 0, 1, 1, 2, 2)
RATE = "1gbit"
USE = "use (%)"


async def measure(bench: Bench):
    party = Party(bench)
    async with party.publishing(2) as publish:
        times = await party.interleave({"aiocoll": publish, "usual": party.usual_method()}, 3)
        yield against_the_usual_method(times, at_least=1.5)
        use = 100 * party.replica_bytes * 8 / statistics.median(times["aiocoll"]) / 1e9
        yield Row("the trainers' link", {USE: use}, Target(USE, at_least=80))
        yield await party.lateness(publish)
