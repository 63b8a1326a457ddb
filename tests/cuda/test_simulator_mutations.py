"""Each scenario passes on the product, and fails once one mistake is written into it."""

import asyncio
import gc
import inspect
import os
import re
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import simulator
from simulator.jobs import simulate

import aiocoll
from aiocoll.testing import Ranks

_PATIENCE = 30
_OPTIONS = {"launch_seconds": 0.02, "call_seconds": 0.002}


def rewrite(function, old, new):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"{function.__qualname__} has changed: update this mutation"
    scope = {}
    exec(f"from __future__ import annotations\n{source.replace(old, new)}", scope)
    function.__code__ = scope[function.__name__].__code__


def remove_the_ready_wait():
    from aiocoll._cuda.running import Runner

    rewrite(Runner._prepare, "event.precede(gpu.stream)", "pass")


def record_done_while_in_progress():
    from aiocoll_nccl import NcclBackend

    rewrite(NcclBackend.launch, "self._settle(", "slice(")


def drop_references_on_cancel():
    from aiocoll._cuda.launch_order import DeviceCall
    from aiocoll._runtime.operation import Operation

    awaiting = Operation.__await__

    def forgetful(self):
        try:
            return (yield from awaiting(self))
        except asyncio.CancelledError:
            for call in gc.get_objects():
                if type(call) is DeviceCall and getattr(call.finish, "__self__", None) is self:
                    call.queued = None
                    for buffer in call.inputs:
                        buffer.array.owner = None
            self._plan.close()
            self._handoff._value = None
            raise

    Operation.__await__ = forgetful


def read_the_stream_in_a_worker():
    from aiocoll._cuda.libraries import NATIVE

    read, worker = NATIVE["cupy"].current_stream, ThreadPoolExecutor()
    NATIVE["cupy"].current_stream = lambda device: worker.submit(read, device).result()


def ungroup_an_exchange():
    from aiocoll_nccl import NcclBackend

    together = NcclBackend.launch

    def apart(self, calls):
        # The core lists them in an order that is safe even so. Within a group, any order is.
        for call in sorted(calls, key=lambda call: call.kind != "send"):
            together(self, [call])

    NcclBackend.launch = apart


def swap_launch_order_on_one_rank():
    from aiocoll._cuda.scheduler import Scheduler

    rewrite(Scheduler.run, "add(match.sequence,", "add(match.sequence ^ self.control.rank,")


def resolve_after_abort():
    from aiocoll._cuda.launch_thread import LaunchThread
    from aiocoll._cuda.scheduler import Scheduler

    rewrite(Scheduler.end, "self.order.give_up()", "self.interrupted.set() or []")
    reporting = "[self._scheduler.report(run.launch) for run in self._runs]"
    rewrite(LaunchThread._shut_down, "self._runs.clear()", reporting)


def poll_from_two_threads():
    from aiocoll._cuda.launch_thread import LaunchThread

    rewrite(
        LaunchThread._watch,
        "run.done.wait()",
        "while not run.done.done(): self._runner.engine.check()",
    )


@contextmanager
def _pair():
    address = f"{os.environ['AIOCOLL_ADDRESS']}.pair"
    options = {"world_size": 2, "address": address, "backend": "nccl"}
    joins = [aiocoll.join(rank=rank, device=f"cuda:{rank}", **options) for rank in range(2)]
    groups = [each.wait() for each in joins]
    try:
        yield groups
    finally:
        for group in groups:
            group.abort()


def _full(rank, value, count=4):
    import cupy

    with cupy.cuda.Device(rank):
        return cupy.full(count, value, "int32")


def _until(condition):
    end = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > end:
            raise TimeoutError(simulator.report())
        time.sleep(0.005)


def _until_launched(count, start):
    before = len(simulator.kernels())
    started = start()
    _until(lambda: len(simulator.kernels()) >= before + count)
    return started


def slow_producer(groups):
    import cupy

    futures = []
    for rank, group in enumerate(groups):
        with cupy.cuda.Device(rank), cupy.cuda.Stream(non_blocking=True) as stream:
            array = cupy.empty(4, "int32")
            simulator.delay(0.1, stream)
            array.fill(rank + 1)
            futures.append(group.allreduce(array))
    assert [each.wait(_PATIENCE).tolist() for each in futures] == [[3] * 4] * 2, "wrong sums"


def cancelled_wait(groups):
    async def cancel(future):
        task = asyncio.ensure_future(future)
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    with simulator.held(device=0):
        array = _full(0, 1)
        abandoned = groups[0].allreduce(array)
        del array
        other = _until_launched(2, lambda: groups[1].allreduce(_full(1, 2)))
        asyncio.run(cancel(abandoned))
        gc.collect()
        bystander = _full(0, 7)
    assert other.wait(_PATIENCE).tolist() == [3] * 4, "wrong sums"
    assert bystander.tolist() == [7] * 4, "another array was overwritten"


def exchange(groups):
    futures = [group.alltoall(_full(rank, rank + 1)) for rank, group in enumerate(groups)]
    # Only a deadlock has both ranks wait to connect at every look.
    stuck = 0
    while not all(each.done() for each in futures):
        stuck = (stuck + 1) * (simulator.report().count("waits for its peers") == 2)
        assert stuck < 200, simulator.report()
        time.sleep(0.01)
    assert [each.result().tolist() for each in futures] == [[1, 1, 2, 2]] * 2


def two_in_flight(groups):
    futures = [
        group.allreduce(_full(rank, 1, count))
        for rank, group in enumerate(groups)
        for count in (4, 5)
    ]
    assert all(np.all(each.wait(_PATIENCE).get() == 2) for each in futures), "wrong sums"


def abort_mid_run(groups):
    with simulator.held(device=1):
        futures = _until_launched(
            2, lambda: [group.allreduce(_full(rank, 1)) for rank, group in enumerate(groups)]
        )
        time.sleep(0.1)
        groups[0].abort()
        with suppress(aiocoll.CollectiveError):
            raise AssertionError(f"it resolved to {futures[0].wait(_PATIENCE).tolist()}")
        # Still held: until the abort, its kernel could finish with the right sum.
        with pytest.raises(aiocoll.CollectiveError):
            futures[1].wait(_PATIENCE)


_MUTATIONS = {
    remove_the_ready_wait: (slow_producer, "race: nothing orders NCCL's allreduce.* user's kernel"),
    record_done_while_in_progress: (slow_producer, "an event .* overtook an NCCL launch"),
    drop_references_on_cancel: (cancelled_wait, "race: nothing orders a free .* NCCL's allreduce"),
    read_the_stream_in_a_worker: (slow_producer, "race: nothing orders NCCL's .* user's kernel"),
    ungroup_an_exchange: (exchange, r"rank 0 of 2: NCCL's send\(.* waits for its peers"),
    swap_launch_order_on_one_rank: (two_in_flight, r"mismatch: allreduce\(4 .* allreduce\(5 "),
    resolve_after_abort: (abort_mid_run, r"it resolved to \[-606348325"),
    poll_from_two_threads: (slow_producer, "two threads are inside calls on the communicator"),
}


def unmutated():
    for scenario in dict.fromkeys(scenario for scenario, _ in _MUTATIONS.values()):
        with _pair() as groups:
            scenario(groups)


def mutated(name):
    mutation, failure = getattr(sys.modules[__name__], name), ""
    mutation()
    try:
        with _pair() as groups:  # The join moves data too, so it may be what fails.
            _MUTATIONS[mutation][0](groups)
    except (AssertionError, aiocoll.CollectiveError) as error:
        failure = str(error)
    return "\n".join([failure, *simulator.violations()])


@pytest.mark.parametrize("seed", range(2))
def test_the_product_passes_every_scenario_and_leaks_nothing(seed):
    simulate(unmutated, seed=seed, leaks=True, **_OPTIONS)


@pytest.mark.parametrize("mutation", _MUTATIONS, ids=lambda each: each.__name__)
def test_a_mutation_is_caught(mutation):
    (found,) = Ranks.run(mutated, 1, mutation.__name__, env=simulator.environment(**_OPTIONS))
    assert re.search(_MUTATIONS[mutation][1], found), found
