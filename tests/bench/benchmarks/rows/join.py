"""Time for every rank to join and learn all the others' addresses, with the ranks in 4 processes.

aiocoll's time also covers what the store does not do: choosing a backend, and linking the ranks so
that a death is noticed. Its rendezvous starts on the clock, and the store's server before it.
"""

import statistics

from crowd import Crowd, join_ranks, store_ranks

from benchmarks.harness import Bench
from benchmarks.report import Row, Target

# Its one rank starts processes of its own.
RANKS = 1
GROWTH = "times as long"


async def measure(bench: Bench):
    few, many, rounds = (10, 40, 1) if bench.quick else (100, 1024, 9)
    # Processes of their own, so that neither pays for the other's threads and garbage.
    with Crowd(bench.scratch) as ours, Crowd(bench.scratch) as theirs:
        contenders = {"aiocoll": (ours, join_ranks), "TCPStore": (theirs, store_ranks)}
        turns = [(name, size) for name in contenders for size in (few, many)]
        times = {turn: [] for turn in turns}
        for crowd, work in contenders.values():
            crowd.run(work, few)  # Imports, and whatever else happens once.
        for _ in range(rounds):
            for name, size in turns:
                crowd, work = contenders[name]
                times[name, size].append(crowd.run(work, size))
            turns.append(turns.pop(0))
    for name in contenders:
        figures = {
            f"{size:,} ranks (ms)": statistics.median(times[name, size]) * 1e3
            for size in (few, many)
        }
        pairs = zip(times[name, few], times[name, many], strict=True)
        figures[GROWTH] = statistics.median(long / short for short, long in pairs)
        yield Row(name, figures, Target(GROWTH, below=15) if name == "aiocoll" else None)
