"""Time for every rank to join and learn all the others' addresses, and then to close.

The ranks are in 4 processes, and both the rendezvous and the store's server start before the clock.
aiocoll's time also covers what the store does not do: encrypting, linking the ranks so that a death
is noticed, opening the log and a backend, and proving that data crosses.
"""

import statistics

from crowd import Crowd, join_ranks, store_ranks

from benchmarks.harness import Bench
from benchmarks.report import Row, Target

# Its one rank starts processes of its own.
RANKS = 1
GROWTH = "times as long"
OF_STORE = "times TCPStore's"
OF_JOIN = "times the join's"


async def measure(bench: Bench):
    few, many, rounds = (10, 40, 1) if bench.quick else (100, 1024, 5)
    # Processes of their own, so that neither pays for the other's threads and garbage.
    with Crowd(bench.scratch) as ours, Crowd(bench.scratch) as theirs:
        contenders = {
            ("join", "close"): (ours, join_ranks),
            ("TCPStore",): (theirs, store_ranks),
        }
        turns = [(steps, size) for steps in contenders for size in (few, many)]
        times = {(step, size): [] for steps, size in turns for step in steps}
        for crowd, work in contenders.values():
            crowd.run(work, few)  # Imports, and whatever else happens once.
        for _ in range(rounds):
            for steps, size in turns:
                crowd, work = contenders[steps]
                for step, seconds in zip(steps, crowd.run(work, size), strict=True):
                    times[step, size].append(seconds)
            turns.append(turns.pop(0))

    def ratio(turn, other):
        return statistics.median(a / b for a, b in zip(times[turn], times[other], strict=True))

    def figures(step):
        found = {f"{n:,} ranks (ms)": statistics.median(times[step, n]) * 1e3 for n in (few, many)}
        return {**found, GROWTH: ratio((step, many), (step, few))}

    of_store = {OF_STORE: ratio(("join", many), ("TCPStore", many))}
    of_join = {OF_JOIN: ratio(("close", many), ("join", many))}
    yield Row("aiocoll", figures("join"), Target(GROWTH, below=15))
    yield Row("TCPStore", figures("TCPStore"))
    yield Row(f"aiocoll, {many:,} ranks", of_store, Target(OF_STORE, at_most=4))
    yield Row("aiocoll, closing", figures("close") | of_join, Target(OF_JOIN, below=1))
