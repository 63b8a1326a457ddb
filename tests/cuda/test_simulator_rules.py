"""The rules of the simulator that no mutation of the product shows."""

import asyncio
import ctypes
import os
import signal
import threading
import time
from contextlib import ExitStack
from ctypes import byref, c_int, c_size_t, c_ubyte, c_void_p
from functools import partial

import numpy as np
import pytest
import simulator
from simulator.tasks import reduce
from simulator.wire import Wire
from waiting import eventually

from aiocoll._cuda.device import Device, Event, get_device
from aiocoll.testing import Ranks


def _taken():
    found = "\n".join(simulator.violations())
    simulator.machine.violations.clear()
    return found


def stream_rules():
    import cupy

    array = cupy.zeros(4)
    with simulator.held():
        array += 1
        with cupy.cuda.Stream():  # A blocking stream follows the legacy one.
            array *= 5
        assert not simulator.idle()
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.1, "it spins"
        assert "waits for its release" in simulator.report()
    assert (array.tolist(), _taken()) == ([5] * 4, "")

    with cupy.cuda.Stream(non_blocking=True) as side:
        array[::2] += 1
    array[1::2] += 1
    assert _taken() == ""
    while not simulator.idle(side):
        time.sleep(0.001)
    array += 1  # The other has run, but only by luck.
    assert "race" in _taken()

    side.synchronize()
    address = array.data.ptr
    del array
    again = cupy.empty(32, "uint8")
    assert (again.data.ptr, set(again.tolist()), _taken()) == (address, {0xDB}, "")

    device = get_device(0)

    async def block():
        Event(device, 0).wait()

    asyncio.run(block())
    assert "on an event loop" in _taken()

    with device.current():
        _, memory = _allocate(24)
        assert "24 bytes" in simulator.machine.leaks(())
        _driver().cuMemFreeAsync(memory, None)
    assert simulator.violations(leaks=True) == []


def _driver():
    return ctypes.CDLL("libcuda.so.1")


def _allocate(nbytes):
    memory = c_void_p()
    return _driver().cuMemAllocAsync(byref(memory), c_size_t(nbytes), None), memory


def memory_runs_out():
    import cupy
    import torch

    with get_device(0).current():
        cached = cupy.empty(1 << 20, "uint8")
        simulator.limit_memory(0)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(1 << 19, "uint8")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 19, device="cuda")
        del cached
        assert _allocate(1 << 19)[0] == 2  # The cache is the library's own.
        assert cupy.empty(1 << 19, "uint8").size
        simulator.limit_memory(None)


def a_block_is_reused_at_once_unless_its_stream_is_recorded():
    import torch

    side = torch.Stream("cuda")
    assert side.native_handle
    assert not hasattr(side, "cuda_stream")
    for recorded in (False, True):
        tensor = torch.ones(4, device="cuda")
        address = tensor.data_ptr()
        side.wait_stream(torch.cuda.current_stream())
        with simulator.held(side):
            with side:
                assert torch.cuda.current_stream().cuda_stream == side.native_handle
                doubled = tensor * 2
            if recorded:
                tensor.record_stream(side)
            del tensor
            assert (torch.zeros(4, device="cuda").data_ptr() != address) == recorded
            torch.cuda.current_stream().synchronize()
        side.synchronize()
        assert (doubled.tolist() == [2] * 4) == recorded
        assert ("race" in _taken()) != recorded


def a_wait_takes_the_event_as_it_is_then():
    import cupy

    driver, event = _driver(), c_void_p()
    first, second, waiting = (cupy.cuda.Stream(non_blocking=True) for _ in range(3))
    with get_device(0).current(), simulator.held(first):
        driver.cuEventCreate(byref(event), 3)
        assert driver.cuEventQuery(event) == 0
        driver.cuEventRecord(event, c_void_p(first.ptr))
        driver.cuStreamWaitEvent(c_void_p(waiting.ptr), event, 0)
        assert driver.cuEventQuery(event) == 600
        driver.cuEventRecord(event, c_void_p(second.ptr))
        assert driver.cuEventSynchronize(event) == 0
        assert not simulator.idle(waiting)
    waiting.synchronize()
    driver.cuEventDestroy_v2(event)


def a_native_thread_keeps_its_context_between_calls():
    driver, libc = _driver(), ctypes.CDLL(None)
    context, thread, key = c_void_p(), c_void_p(), c_int()
    driver.cuDevicePrimaryCtxRetain(byref(context), 1)
    found, before = c_void_p(), simulator.calls("cuCtxGetCurrent")

    # Each is a call from C of its own: the thread's function, then its key's destructor.
    @ctypes.CFUNCTYPE(None, c_void_p)
    def begin(_):
        driver.cuCtxSetCurrent(context)
        libc.pthread_setspecific(key, byref(found))

    libc.pthread_key_create(byref(key), driver.cuCtxGetCurrent)
    libc.pthread_create(byref(thread), None, begin, None)
    libc.pthread_join(thread, None)
    assert (found.value, simulator.calls("cuCtxGetCurrent")) == (context.value, before + 1)


def _on_a_new_thread(function):
    """The devices that have a context after it, of which 0 is then forgotten."""
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()
    found = simulator.contexts()
    simulator.machine.contexts.discard(0)
    return found


def a_thread_with_no_context_starts_one_on_device_0():
    import cupy
    import torch

    def within(*blocks):
        with ExitStack() as stack:
            for each in blocks:
                stack.enter_context(each())

    simulator.machine.contexts.clear()
    ours, stream = Device(1).current, torch.cuda.Stream(1)
    for block in (lambda: cupy.cuda.Device(1), lambda: torch.cuda.stream(stream)):
        assert _on_a_new_thread(partial(within, block)) == [0, 1]
        assert _on_a_new_thread(partial(within, ours, block)) == [1]
    assert _on_a_new_thread(partial(within, lambda: torch.cuda.device(1))) == [1]
    nccl = ctypes.CDLL("libnccl.so.2")
    for release in (nccl.ncclCommAbort, nccl.ncclCommDestroy):
        assert _on_a_new_thread(partial(release, _open(nccl, [1])[0][0])) == [0, 1]


class _Id(ctypes.Structure):
    _fields_ = (("data", c_ubyte * 128),)


def _state(nccl, comm):
    state = c_int()
    nccl.ncclCommGetAsyncError(comm, byref(state))
    return state.value


def _settle(nccl, comms):
    while 7 in (states := [_state(nccl, each) for each in comms]):
        time.sleep(0.001)
    return states


def _open(nccl, ordinals):
    unique, comms = _Id(), [c_void_p() for _ in ordinals]
    config = np.array([48, 0, 0xCAFEBEEF, 22602, 0], np.uint32).tobytes()
    nccl.ncclGetUniqueId(byref(unique))
    for rank, ordinal in enumerate(ordinals):
        with get_device(ordinal).current():
            nccl.ncclCommInitRankConfig(byref(comms[rank]), len(comms), unique, rank, config)
    return comms, _settle(nccl, comms)


def nccl_rules():
    import cupy

    nccl = ctypes.CDLL("libnccl.so.2")
    assert _open(nccl, [0, 0])[1] == [5, 5]
    comms, states = _open(nccl, [0, 1])
    assert states == [0, 0]
    arrays = [cupy.cuda.Device(rank).use() and cupy.ones(2, "uint8") for rank in range(2)]

    def post(function, rank):
        with get_device(rank).current():
            return function(
                c_void_p(arrays[rank].data.ptr), c_size_t(2), 1, 1 - rank, comms[rank], None
            )

    assert post(nccl.ncclSend, 0) == 7  # The first waits for its peer on the host.
    assert post(nccl.ncclSend, 0) == 4
    assert "is in progress" in _taken()
    post(nccl.ncclRecv, 1)
    assert _settle(nccl, comms) == [0, 0]
    assert arrays[1].tolist() == [1, 1]

    post(nccl.ncclRecv, 1)
    _settle(nccl, comms)
    done = Event(get_device(1), 0)
    time.sleep(0.05)
    assert not done.done()
    assert "recv(2 uint8, rank 0) waits for ranks [0]" in simulator.report()
    simulator.break_communicators()
    assert _settle(nccl, comms) == [6, 6]
    nccl.ncclCommAbort(comms[1])
    done.wait()
    assert (arrays[1].tolist(), _taken()) == ([0xDB] * 2, "")
    assert nccl.ncclCommAbort(comms[1]) == 4
    assert "has been freed" in _taken()


class _Pair:
    """A communicator of two ranks in this process, with a stream and an array for each."""

    def __init__(self):
        import cupy

        self.nccl = ctypes.CDLL("libnccl.so.2")
        self.comms, _ = _open(self.nccl, [0, 1])
        self.streams, self.arrays = [], []
        for rank in range(2):
            with cupy.cuda.Device(rank), cupy.cuda.Stream(non_blocking=True) as stream:
                self.streams.append(stream)
                self.arrays.append(cupy.full(4096, rank + 1, "uint8"))

    def call(self, rank, name, offsets, count, *rest):
        buffers = [c_void_p(self.arrays[rank].data.ptr + each) for each in offsets]
        queue = self.comms[rank], c_void_p(self.streams[rank].ptr)
        with get_device(rank).current():
            return getattr(self.nccl, name)(*buffers, c_size_t(count), 1, *rest, *queue)

    def allreduce(self, rank, count=2):
        self.call(rank, "ncclAllReduce", (0, 0), count, 0)

    def settle(self, ranks=(0, 1)):
        _settle(self.nccl, [self.comms[rank] for rank in ranks])

    def read(self, rank, count=2):
        with self.streams[rank]:
            return self.arrays[rank][:count].tolist()

    def warm(self):
        for rank in range(2):
            self.allreduce(rank)
        self.settle()
        assert self.read(0) == self.read(1) == [3, 3]
        return self

    def abort(self, ranks=(0, 1)):
        for rank in ranks:
            with get_device(rank).current():
                self.nccl.ncclCommAbort(self.comms[rank])


def each_first_launch_waits_for_the_other_side():
    pair = _Pair().warm()

    def message(source):
        return lambda r: pair.call(r, "ncclSend" if r == source else "ncclRecv", [0], 2, 1 - r)

    larger = partial(pair.allreduce, count=4096)
    for launch in (
        larger,
        lambda r: pair.call(r, "ncclBroadcast", (0, 0), 2, 0),
        *map(message, (0, 1)),
    ):
        launch(0)
        assert {_state(pair.nccl, pair.comms[0]) for _ in range(9)} == {7}
        launch(1)
        pair.settle()
        for rank in range(2):  # The second needs no peer.
            launch(rank)
            pair.settle([rank])
    pair.abort()


def in_place_is_at_the_ranks_own_offset():
    pair = _Pair()
    for rank in range(2):
        pair.call(rank, "ncclAllGather", (2 * rank, 0), 2)
    pair.settle()
    for rank in range(2):
        pair.call(rank, "ncclReduceScatter", (0, 2 * rank), 2, 0)
    pair.settle()
    assert [pair.read(rank, 4) for rank in range(2)] == [[2, 2, 2, 2], [1, 1, 4, 4]]
    assert pair.call(1, "ncclAllGather", (0, 0), 2) == 4
    assert pair.call(0, "ncclReduceScatter", (0, 2), 2, 0) == 4
    assert _taken().count("are not in place") == 2
    pair.abort()


def an_abort_lets_the_peer_finish_over_garbage():
    pair = _Pair().warm()
    with simulator.held(pair.streams[1]):
        for rank in range(2):
            pair.allreduce(rank)
        pair.settle()
        pair.abort([0])
        late = simulator.machine.communicators[pair.comms[1].value]
        assert eventually(
            lambda: any(b"\xdb" in v[1] for k, v in dict(late.inbox).items() if k[1] == "data")
        )
    assert (pair.read(1), _state(pair.nccl, pair.comms[1])) == ([0xDB + 3] * 2, 0)
    pair.abort([1])


def communicators_take_turns_in_one_order():
    pairs = [_Pair().warm(), _Pair().warm()]

    def launch(rank, order, wait=True):
        for index in order:
            if wait:
                pairs[index].streams[rank].wait_event(pairs[1 - index].streams[rank].record())
            pairs[index].allreduce(rank)
            pairs[index].settle([rank])

    for rank in range(2):
        launch(rank, (0, 1))
    assert ([pair.read(rank) for pair in pairs for rank in range(2)], _taken()) == (
        [[6, 6]] * 4,
        "",
    )

    launch(0, (0, 1), wait=False)
    assert "nothing orders NCCL's allreduce" in _taken()
    assert eventually(
        lambda: any(each.running for each in simulator.machine.communicators.values())
    )
    launch(1, (1, 0))
    assert eventually(lambda: "and after it on another" in "".join(simulator.violations()))
    assert sum(e.running for e in simulator.machine.communicators.values() if e.device == 0) <= 1

    pairs[0].allreduce(0, 4096)
    pairs[1].allreduce(0, 4096)
    assert "two communicators launch at once" in _taken()
    simulator.machine.violate = lambda text: None  # The peers' orders are still coming in.
    _taken()


_RULES = (
    stream_rules,
    memory_runs_out,
    a_block_is_reused_at_once_unless_its_stream_is_recorded,
    a_wait_takes_the_event_as_it_is_then,
    a_native_thread_keeps_its_context_between_calls,
    each_first_launch_waits_for_the_other_side,
    in_place_is_at_the_ranks_own_offset,
    an_abort_lets_the_peer_finish_over_garbage,
    a_thread_with_no_context_starts_one_on_device_0,
)


def check(*names):
    for name in names:
        globals()[name]()
        assert _taken() == "", name


@pytest.mark.parametrize(
    "rules",
    [_RULES, [nccl_rules], [communicators_take_turns_in_one_order]],
    ids=["most", "errors", "order"],
)
def test_rules(rules):
    variables = simulator.environment(libraries=("cupy", "torch"))
    Ranks.run(check, 1, *(each.__name__ for each in rules), env=variables)


def test_the_host_cannot_read_device_memory():
    script = """
        import ctypes, resource, cupy
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(cupy.ones(1).data.ptr, 1)
    """
    with Ranks(script, 1, env=simulator.environment()) as job:
        assert job.wait() == [-signal.SIGSEGV]


def test_a_violation_fails_the_job(simulate):
    script = """
        import cupy
        array = cupy.ones(1)
        with cupy.cuda.Stream(non_blocking=True):
            array += 1
    """
    with pytest.raises(AssertionError, match="race: nothing orders"):
        simulate(script)


@pytest.mark.parametrize(
    ("dtype", "op", "values", "expected"),
    [
        ("float32", "max", [np.nan, 1], 1),
        ("float16", "sum", [2048, 1, 1], 2048),
        ("int8", "avg", [-3, 0], -1),
        ("uint8", "avg", [200, 100], 22),
    ],
)
def test_arithmetic_is_nccls(dtype, op, values, expected):
    assert reduce([np.array([each], dtype) for each in values], op).tolist() == [expected]


def collect_as_threads_start():
    """The collector may run on any thread, and an array that it frees needs the simulator."""
    import cupy

    begin = threading.Thread._bootstrap_inner

    def collect_and_begin(thread):
        garbage.clear()
        begin(thread)

    garbage = [cupy.empty(1)]
    threading.Thread._bootstrap_inner = collect_and_begin
    with simulator.machine.lock:
        wire = Wire(f"collected-{os.getpid()}", 0, 2, lambda peer, message: None)
        simulator.machine.wake()
    wire.close()
    return cupy.ones(1).tolist()


def test_the_simulator_waits_for_no_new_thread_under_its_lock(simulate):
    assert simulate(collect_as_threads_start, timeout=15) == [[1]]
