"""What recording for traces and metrics adds to an 8 B allreduce on 2 ranks.

Recording is always on. For the comparison, the same group has it turned off in the native core.
"""

import statistics

from benchmarks.contenders import awaited
from benchmarks.doubling import Doubling
from benchmarks.harness import Bench, Contender, median_ratio
from benchmarks.report import Row, Target

RANKS = 2


async def measure(bench: Bench):
    data = Doubling.of_size(bench.group, 8)
    switch = bench.group._dispatcher.native.record_fast_path

    def contender(name: str, records: bool) -> Contender:
        def prepare() -> None:
            switch(records)
            data.prepare()

        return Contender(name, awaited(bench.group, data.t).repeat, prepare=prepare)

    contenders = [contender("recorded", True), contender("not recorded", False)]
    times = await bench.interleave(contenders, data.prepare, data.check, data.most_calls)
    switch(True)
    figures = {f"{name} (us)": statistics.median(each) * 1e6 for name, each in times.items()}
    figures["cost ratio"] = median_ratio(times["recorded"], times["not recorded"])
    yield Row("8 B", figures, Target("cost ratio", at_most=1.2))
