"""The benchmark's arithmetic and bookkeeping. Nothing here asserts on a clock."""

import asyncio
import inspect
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from benchmarks import rows
from benchmarks.doubling import BLOCK, Doubling
from benchmarks.harness import Bench, Contender, compare
from benchmarks.report import Point, Row, Target, charts, table


class Alone:
    async def barrier(self):
        pass

    async def allgather_object(self, value):
        return [value]


def interleave(check):
    log = []

    def contender(name):
        async def repeat(calls):
            log.append((name, calls))

        return Contender(name, repeat)

    bench = Bench(Alone(), comm=None, mpi_cores=set(), scratch=None, address="", quick=True)
    return asyncio.run(
        bench.interleave([contender("a"), contender("b")], log.clear, check(log), 10)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="sets CPU affinity")
class TestInterleave:
    def test_each_batch_is_checked_with_the_calls_it_made(self):
        batches = []

        def record(log):
            return lambda calls: batches.append((calls, sum(n for _, n in log))) or True

        times = interleave(record)
        assert {name: len(rounds) for name, rounds in times.items()} == {"a": 2, "b": 2}
        assert all(told == made <= 10 for told, made in batches)

    def test_singly_each_timed_call_follows_a_write_and_a_barrier(self):
        log = []

        async def repeat(calls):
            log.extend(["call"] * calls)

        def check(calls):
            return log == ["call"] + ["write", "barrier", "call"] * (calls - 1) and calls > 1

        comm = SimpleNamespace(Barrier=lambda: log.append("barrier"))
        bench = Bench(Alone(), comm, mpi_cores=set(), scratch=None, address="", quick=True)
        rounds = bench.interleave(
            [Contender("a", repeat)], log.clear, check, 10, lambda: log.append("write"), singly=True
        )
        assert len(asyncio.run(rounds)["a"]) == 2

    def test_a_wrong_result_names_the_contender(self):
        with pytest.raises(AssertionError, match="b gave a wrong result"):
            interleave(lambda log: lambda calls: log[0][0] != "b")


def test_speed_is_the_median_of_ratios_not_the_ratio_of_medians():
    figures = compare({"aiocoll": [1, 2, 9], "peer": [3, 20, 9]})
    assert figures == {"aiocoll (us)": 2e6, "peer (us)": 9e6, "vs peer": 3}


def test_the_table_shows_a_miss():
    measured = [
        Row("fast", {"speed": 2.0}, Target("speed", at_least=2)),
        Row("late", {"lag": 5.0}, Target("lag", below=5)),
        Row("other", {"lag": 1234.5}),
    ]
    assert table(measured).splitlines() == [
        "| case  | speed |   lag | target     | met |",
        "| ----- | ----: | ----: | ---------- | --- |",
        "| fast  |  2.00 |       | speed >= 2 | yes |",
        "| late  |       |  5.00 | lag < 5    | NO  |",
        "| other |       | 1,234 |            |     |",
    ]


def test_only_the_times_of_rows_with_a_point_are_charted():
    measured = [
        Row("small", compare({"aiocoll": [1], "peer": [3]}), point=Point("chart", 8)),
        Row("large", compare({"aiocoll": [2]}), point=Point("chart", 64)),
        Row("other", compare({"aiocoll": [5]})),
    ]
    assert charts(measured) == {"chart": {"aiocoll": {8: 1e6, 64: 2e6}, "peer": {8: 3e6}}}


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_repeated_sums_stay_finite_and_a_wrong_one_is_seen(dtype, ranks):
    arrays = np.empty((ranks, BLOCK + 5), dtype)
    everyone = [
        Doubling(SimpleNamespace(rank=rank, world_size=ranks), t) for rank, t in enumerate(arrays)
    ]
    for data in everyone:
        data.prepare()
    for _ in range(data.most_calls):
        arrays[:] = arrays.astype(np.float32).sum(0)
    assert np.isfinite(arrays).all()
    assert data.check(data.most_calls)
    assert not data.check(data.most_calls - 1)
    data.t[-1] = data.t[-2]
    assert not data.check(data.most_calls)


@pytest.mark.parametrize("name", rows.names())
def test_each_module_of_rows_has_what_the_driver_needs(name):
    module = rows.load(name)
    assert module.__doc__
    assert module.RANKS >= 1
    if hasattr(module, "HOSTS"):
        assert name.startswith("hosts_") and len(module.HOSTS) == module.RANKS
    assert inspect.isasyncgenfunction(module.measure)
