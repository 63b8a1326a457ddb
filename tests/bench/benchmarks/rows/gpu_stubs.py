"""aiocoll's own cost for a 4 KiB allreduce of CUDA arrays on 2 ranks. These are not GPU figures.

The driver and NCCL are no-op C stubs, and the array is a stand-in for CuPy's. A launch is timed
from the later call to the later ncclAllReduce. A busy caller runs Python until its launch.
"""

import contextlib
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks import stubs
from benchmarks.harness import Bench, median_ratio
from benchmarks.report import Row, Target

# Its one rank starts processes of its own.
RANKS = 1
COMMIT = "0175fc2"
BASELINE = Path(sys.prefix, "baseline")
SHARE, LATER = f"share of {COMMIT}'s", "times the idle caller's"
TIME, CPU, CALLS = "call to end, us", "CPU, us", "driver calls"
# How late rank 1 calls, in nanoseconds, and which ranks are busy.
LAUNCHES = {"ranks call together": (0, [True, True]), "peer 1 ms late": (10**6, [True, False])}


def one_round(pair: stubs.Pair, calls: int, launches: int) -> dict[str, float]:
    ranks = pair.ask("repeat", calls, stubs.DRIVER_CALLS)
    found = {
        TIME: 1e6 * max(rank["time"] for rank in ranks),
        CPU: 1e6 * statistics.mean(rank["cpu"] for rank in ranks),
        CALLS: max(sum(rank["driver"].values()) for rank in ranks),
    }
    for name in stubs.DRIVER_CALLS:
        found[name] = max(rank["driver"][name] for rank in ranks)
    for case, (lateness, busy) in LAUNCHES.items():
        for caller, flags in ("idle", [False, False]), ("busy", busy):
            moments = zip(*pair.ask("launch", launches, lateness, flags), strict=True)
            delays = [max(a[1], b[1]) - max(a[0], b[0]) for a, b in moments]
            found[f"launch, {case}, {caller}, us"] = statistics.median(delays) / 1e3
    return found


async def measure(bench: Bench):
    versions = {"aiocoll": None}
    if (BASELINE / "aiocoll").exists():
        versions[COMMIT] = BASELINE
    else:
        why = "`make bench` builds it, from a clone that has it in its history"
        print(f"Commit {COMMIT} is left out, as it is not in {BASELINE}: {why}.", file=sys.stderr)
    stubs.build(bench.scratch)
    rounds = defaultdict(lambda: defaultdict(list))
    with contextlib.ExitStack() as stack:
        pairs = [
            (v, stack.enter_context(stubs.start(bench.scratch, versions[v]))) for v in versions
        ]
        for _, pair in pairs:
            one_round(pair, 50, 1)
        for _ in range(1 if bench.quick else 11):
            for version, pair in pairs:
                for case, figure in one_round(pair, 300, 5).items():
                    rounds[case][version].append(figure)
            pairs.reverse()

    for case, each in rounds.items():
        figures, target = {v: statistics.median(each[v]) for v in versions}, None
        if case in (TIME, CPU) and COMMIT in versions:
            figures[SHARE] = median_ratio(each["aiocoll"], each[COMMIT])
            target = Target(SHARE, at_most=0.2)
        elif case == CALLS:
            target = Target("aiocoll", at_most=6)
        elif "busy" in case:
            idle = rounds[case.replace("busy", "idle")]
            figures[LATER] = median_ratio(each["aiocoll"], idle["aiocoll"])
            target = Target(LATER, at_most=3)
        if any(figures.values()):
            yield Row(f"  {case}" if case in stubs.DRIVER_CALLS else case, figures, target)
