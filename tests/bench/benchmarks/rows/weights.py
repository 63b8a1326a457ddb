"""An update of 301 tensors and 500 MB, from 2 trainers to two replicas of 2 ranks, on one host.

The usual method gathers each whole tensor, casts it, and broadcasts it over torch's Gloo.
"""

from benchmarks.harness import Bench
from benchmarks.weight_sync import Party, against_the_usual_method

RANKS = 6


async def measure(bench: Bench):
    party = Party(bench)
    async with party.publishing(2) as publish:
        times = await party.interleave({"aiocoll": publish, "usual": party.usual_method()}, 5)
        yield against_the_usual_method(times, at_least=3)
        yield await party.lateness(publish)
