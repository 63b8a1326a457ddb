"""Each scenario passes on the product, and fails once one mistake is patched into it."""

import asyncio
import gc
import os
import re
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import simulator
from simulator.jobs import simulate

import aiocoll
from aiocoll.testing import Ranks

_PATIENCE = 30
_OPTIONS = {"launch_seconds": 0.02, "call_seconds": 0.002}


def wrap(owner, name):
    """Replace a method by a function that takes the original first."""

    def replace(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: function(original, *args, **options))

    return replace


def remove_the_ready_wait():
    from aiocoll._cuda.device import Event

    Event.precede = lambda self, stream: None


def record_done_while_in_progress():
    from aiocoll_nccl import NcclBackend

    @wrap(NcclBackend, "_settle")
    def _(settle, self, what, give_up):
        if what != "a launch":
            settle(self, what, give_up)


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
    from aiocoll._cuda.launch_order import MatchOrder
    from aiocoll._cuda.scheduler import Scheduler

    # So native code launches nothing, and both calls take a place. Otherwise the first alone would
    # if it came before the launch thread was ready, and the swap would hang before any launch.
    Scheduler._is_alone = lambda self: False

    @wrap(MatchOrder, "add")
    def _(add, self, sequence, part):
        return add(self, sequence ^ self._rank, part)


def launch_each_group_as_it_matches():
    from aiocoll._cuda import device_order

    @wrap(device_order, "enter")
    def _(enter, ordinal, member):
        return enter((ordinal, member.group_id), member)


def do_not_follow_the_other_group():
    from aiocoll._cuda.launch_thread import LaunchThread

    LaunchThread._follow_other_group = lambda self, launches: None


def succeed_unconfirmed():
    from aiocoll._cuda.agreements import Agreements

    Agreements.confirm = lambda self, launch, then: then()


def fail_before_the_abort():
    from aiocoll_nccl import NcclBackend

    from aiocoll._cuda.scheduler import Scheduler

    NcclBackend.close = lambda self, abort: threading.Event().wait()  # The abort is slow.

    @wrap(Scheduler, "end")
    def _(end, self, *why):
        self.released = Future()
        self.released.set_result(None)
        end(self, *why)


def poll_from_two_threads():
    from aiocoll._cuda.running import Runner

    @wrap(Runner, "launch")
    def _(launch, self, run):
        launch(self, run)
        with ThreadPoolExecutor(2) as pool:
            for _ in range(2):
                pool.submit(_until, lambda: self.engine.check() or simulator.violations())


@contextmanager
def _pair(name="pair"):
    address = f"{os.environ['AIOCOLL_ADDRESS']}.{name}"
    options = {"world_size": 2, "address": address, "backend": "nccl"}
    joins = [aiocoll.join(name, rank=rank, device=f"cuda:{rank}", **options) for rank in range(2)]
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


def two_groups(groups):
    with _pair("other") as others:
        launched = len(simulator.kernels())
        with simulator.held(device=0), simulator.held(device=1):
            futures = [group.allreduce(_full(group.rank, 1)) for group in (*groups, *others)]
            _until(lambda: simulator.violations() or len(simulator.kernels()) >= launched + 4)
        _until(lambda: simulator.violations() or all(each.done() for each in futures))


def _start_sums(groups):
    arrays = [_full(rank, 1) for rank in range(2)]
    return arrays, _until_launched(2, lambda: [g.allreduce(arrays[g.rank]) for g in groups])


def abort_unheard(groups):
    """Rank 1 hears of the break only once its kernel has ended, as if it had been cut off."""
    deaf, endings, confirmed = groups[1]._dispatcher.scheduler.loaded, [], threading.Event()
    deaf.end = lambda *why: endings.append(why)

    @wrap(deaf, "confirm")
    def _(confirm, launch):
        confirm(launch)
        confirmed.set()

    with simulator.held(device=1):
        _, futures = _start_sums(groups)
        groups[0].abort()
        with pytest.raises(aiocoll.CollectiveError):
            futures[0].wait(_PATIENCE)
        _until(lambda: any(map(_has_garbage, list(simulator.machine.communicators.values()))))
    assert confirmed.wait(_PATIENCE)
    _until(lambda: endings)
    del deaf.end
    deaf.end(*endings[0])
    with suppress(aiocoll.CollectiveError):
        raise AssertionError(f"it resolved to {futures[1].wait(_PATIENCE).tolist()}")


def _has_garbage(comm):
    return any(key[1] == "data" and b"\xdb" in said[1] for key, said in dict(comm.inbox).items())


def reuse_after_failure(groups):
    with simulator.held(device=1):
        arrays, futures = _start_sums(groups)
        groups[0].abort()
        with pytest.raises(aiocoll.CollectiveError):
            futures[0].wait(_PATIENCE)
        arrays[0].fill(7)


_MUTATIONS = {
    remove_the_ready_wait: (slow_producer, "race: nothing orders NCCL's allreduce.* user's kernel"),
    record_done_while_in_progress: (slow_producer, "an event .* overtook an NCCL launch"),
    drop_references_on_cancel: (cancelled_wait, "race: nothing orders a free .* NCCL's allreduce"),
    read_the_stream_in_a_worker: (slow_producer, "race: nothing orders NCCL's .* user's kernel"),
    ungroup_an_exchange: (exchange, r"rank 0 of 2: NCCL's send\(.* waits for its peers"),
    swap_launch_order_on_one_rank: (two_in_flight, r"mismatch: allreduce\(4 .* allreduce\(5 "),
    launch_each_group_as_it_matches: (two_groups, "launch order: "),
    do_not_follow_the_other_group: (two_groups, "nothing orders NCCL's .* another communicator's"),
    succeed_unconfirmed: (abort_unheard, r"it resolved to \[-606348324"),
    fail_before_the_abort: (reuse_after_failure, "race: nothing orders a user's kernel .* NCCL's"),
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
    except (AssertionError, TimeoutError, aiocoll.CollectiveError) as error:
        failure = str(error)
    return "\n".join([failure, *simulator.violations()])


@pytest.mark.parametrize("seed", range(2))
def test_the_product_passes_every_scenario_and_leaks_nothing(seed):
    simulate(unmutated, seed=seed, leaks=True, **_OPTIONS)


@pytest.mark.parametrize("mutation", _MUTATIONS, ids=lambda each: each.__name__)
def test_a_mutation_is_caught(mutation):
    (found,) = Ranks.run(mutated, 1, mutation.__name__, env=simulator.environment(**_OPTIONS))
    assert re.search(_MUTATIONS[mutation][1], found), found
