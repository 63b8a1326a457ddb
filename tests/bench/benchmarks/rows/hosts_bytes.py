"""Bytes between 2 hosts for 32 MiB of float32, as a multiple of the least that must cross.

The digits are the ranks' hosts. Headers, acknowledgements and heartbeats count.
"""

from crossing import multiples_of_the_least

from benchmarks.harness import Bench
from benchmarks.report import Row, Target

# Its one rank starts jobs of its own.
RANKS = 1
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "eth0"}
PLACEMENTS = "00001111", "001011"
NAMES = {"zmq": "zmq", "gloo": "Gloo", "ucc": "UCC"}


async def measure(bench: Bench):
    for placement in PLACEMENTS[bench.quick :]:
        found = multiples_of_the_least([*map(int, placement)], [*NAMES], 2**25)
        for backend, multiples in found.items():
            figures = {**multiples, "worst": max(multiples.values())}
            yield Row(f"{placement} on {NAMES[backend]}", figures, Target("worst", at_most=1.1))
