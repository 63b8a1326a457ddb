"""The scenarios of test_process_group_on_cuda.py, for two ranks with a simulated GPU each.

The simulator reports any use of a tensor that nothing orders, so reading a result is a check too.
"""

import copy
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import simulator
import torch
import torch.distributed as dist
from simulated_cuda import streams
from torch.nn.parallel import DistributedDataParallel
from waiting import eventually

import aiocoll
import aiocoll.torch

PATIENCE = 60
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def start(rank, store):
    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream would order too much.
    patience = timedelta(seconds=2 * PATIENCE)
    dist.init_process_group("aiocoll", f"file://{store}", patience, 2, rank)


def gpu(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).cuda()


@contextmanager
def stalled():
    """The current stream runs nothing in this block, which fails if the host waits for it."""
    stream, gave_up = torch.cuda.current_stream(), []

    def give_up():
        gave_up.append(True)
        simulator.release(stream, stream.device_index)

    timer = threading.Timer(PATIENCE, give_up)
    timer.start()
    try:
        with simulator.held(stream, stream.device_index):
            torch.zeros(1, device="cuda")
            yield
    finally:
        timer.cancel()
    assert not gave_up, "the host waited for the GPU"


def strided(*values):
    return torch.stack([gpu(*values)] * 2, 1)[:, 0]


@scenario
def collectives_leave_the_host_free(rank):
    own = [rank + 1, rank + 3]
    total, mean, sent, rooted = (gpu(*own) for _ in range(4))
    gathered, share, swapped, uneven = (torch.empty(n, device="cuda") for n in (4, 1, 2, 2))
    listed, collected, scattered = [gpu(0, 0), gpu(0, 0)], [gpu(0, 0), gpu(0, 0)], gpu(0, 0)
    with stalled():
        dist.all_reduce(total)
        dist.all_reduce(total)
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        dist.broadcast(sent, 1)
        dist.reduce(rooted, 0)
        dist.all_gather_single(gathered, total)
        dist.all_gather(listed, mean)
        dist.reduce_scatter_single(share, total)
        dist.all_to_all_single(swapped, total)
        dist.all_to_all_single(uneven, total, [1, 1], [1, 1])
        dist.gather(total, None if rank else collected, 0)
        dist.scatter(scattered, None if rank else listed, 0)
    assert total.tolist() == [6, 14]
    assert mean.tolist() == scattered.tolist() == listed[1].tolist() == [1.5, 3.5]
    assert (sent.tolist(), rooted.tolist()) == ([2, 4], [2, 4] if rank else [3, 7])
    assert (gathered.tolist(), share.tolist()) == ([6, 14] * 2, [28 if rank else 12])
    assert swapped.tolist() == uneven.tolist() == [14 if rank else 6] * 2
    assert collected[1].tolist() == ([0, 0] if rank else [6, 14])


@scenario
def fsdps_buffers_go_in_place_and_a_max_stays_on_the_gpu(rank):
    gathered, summed, top = gpu(*[rank + 1] * 4), gpu(1, 2, 3, 4), gpu(rank, -rank)
    mine = slice(2 * rank, 2 * rank + 2)
    dist.barrier()
    copies, allocated = simulator.calls("cuMemcpyAsync"), streams.allocations
    with stalled():
        dist.all_gather_single(gathered, gathered[mine])
        dist.reduce_scatter_single(summed[mine], summed)
        dist.all_reduce(top, dist.ReduceOp.MAX)
        assert streams.allocations == allocated + 1  # That is the stall's own.
    assert simulator.calls("cuMemcpyAsync") == copies
    assert (gathered.tolist(), top.tolist()) == ([1, 1, 2, 2], [1, 0])
    assert summed[mine].tolist() == [2, 4, 6, 8][mine]


@scenario
def later_steps_are_queued(rank):
    column, whole = strided(rank, 2), gpu(rank + 2, -7, dtype=torch.int32)
    several, share, parts = [gpu(1), gpu(rank, 5)], gpu(*[0] * (1 + rank)), [gpu(1), gpu(2, 3)]
    with stalled():
        dist.all_reduce(column)
        dist.all_reduce(whole, dist.ReduceOp.AVG)
        dist.all_reduce_coalesced(several)
        dist.reduce_scatter(share, parts)
        seen = [each.clone() for each in (column, whole, *several, share)]
        del column, whole, several, share, parts
    assert [each.tolist() for each in seen] == [[1, 4], [2, -7], [2], [1, 10], [[2], [4, 6]][rank]]


@scenario
def inputs_may_overlap_outputs(rank):
    swapped, listed, parts = gpu(rank, 5), [gpu(rank), gpu(rank)], [gpu(1), gpu(2)]
    shifted = gpu(1, 2, 3)
    with stalled():
        for each in (swapped, listed[rank], parts[0], shifted):
            dist.all_reduce(each)
        dist.all_to_all_single(swapped, swapped)
        dist.all_gather(listed, listed[rank])
        dist.scatter(parts[0], None if rank else parts, 0)
        dist.reduce_scatter_single(shifted[1 - rank :][:1], shifted[:2])
    assert swapped.tolist() == [[1, 1], [10, 10]][rank]
    assert [each.item() for each in listed] == [1, 1]
    assert (parts[0].item(), shifted[1 - rank].item()) == (2, [4, 8][rank])


@scenario
def a_call_follows_the_one_before_without_a_wait(rank):
    dense, joined, whole = gpu(1), gpu(1), gpu(3 * rank + 1, dtype=torch.int32)
    other = gpu(0)
    with stalled():
        works = [
            dist.all_reduce(dense, async_op=True),
            dist.all_reduce(dense, async_op=True),
            dist.all_reduce(joined, async_op=True),
            dist.all_reduce_coalesced([joined, other], async_op=True),
            dist.all_reduce(whole, dist.ReduceOp.AVG, async_op=True),
            dist.all_reduce(whole, async_op=True),
        ]
        for work in works[1::2]:
            work.wait()
    assert (dense.item(), joined.item(), whole.item()) == (4, 4, 4)


@scenario
def every_stream_that_waits_is_ordered(rank):
    column, seen = strided(1, 2), []
    with stalled():
        work = dist.all_reduce(column, async_op=True)
        for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                work.wait()
                seen.append((stream, column.clone()))
        assert not work.is_completed()
    for stream, values in seen:
        with torch.cuda.stream(stream):
            assert values.tolist() == [2, 4]


@scenario
def a_completed_call_may_be_read_on_any_stream(rank):
    for end in (
        lambda work: eventually(work.is_completed),
        lambda work: work.wait(timedelta(seconds=PATIENCE)),
        lambda work: dist.barrier(),
    ):
        column = strided(1, 2)
        end(dist.all_reduce(column, async_op=True))
        with torch.cuda.stream(torch.cuda.Stream()):
            assert column.tolist() == [2, 4]


@scenario
def a_wait_with_a_timeout_blocks_the_host(rank):
    total = gpu(1)
    with stalled():
        work = dist.all_reduce(total, async_op=True)
        work.wait()
        with pytest.raises(aiocoll.CollectiveTimeout):
            work.wait(timedelta(seconds=0.05))
    work.wait(timedelta(seconds=PATIENCE))
    assert work.is_completed()


@scenario
def a_barrier_follows_the_current_stream(rank):
    stream = torch.cuda.current_stream()
    for group in (None, dist.new_group()):  # The second has seen no tensor.
        simulator.delay(0.1, stream, rank)
        dist.barrier(group)
        assert simulator.idle(stream, rank)


@scenario
def messages_leave_the_host_free(rank):
    data, column, room = gpu(1, 2), strided(0, 0), gpu(0, 0, 9)
    second = gpu(0, 0, 0)
    dist.recv(data, 0) if rank else dist.send(data, 1)
    with stalled():
        if rank:
            works = [dist.irecv(each, 0) for each in (column, room, second)]
        else:
            works = [dist.isend(data, 1) for _ in range(3)]
        for work in reversed(works):
            work.wait()
    if rank:  # The last two were shorter than their buffers, and took a second try.
        assert [t.tolist() for t in (column, room, second)] == [[1, 2], [1, 2, 9], [1, 2, 0]]
        assert dist.recv(data) == 0
    else:
        dist.send(data, 1)


@scenario
def an_all_to_all_that_tries_again_leaves_the_host_free(rank):
    data, outs = gpu(rank, rank + 2), [gpu(0, 0), gpu(0, 0)]
    sizes = [[1, 1]] * 2 if rank else []
    with stalled():
        for out in outs:
            dist.all_to_all_single(out, data, *sizes)
    assert [out.tolist() for out in outs] == [[2 * rank, 2 * rank + 1]] * 2


@scenario
def a_batch_is_one_nccl_group(rank):
    data, column, peer = gpu(rank, rank), strided(9, 9), 1 - rank

    def batch():
        ops = [dist.P2POp(dist.isend, data, peer), dist.P2POp(dist.irecv, column, peer)]
        return dist.batch_isend_irecv(ops)

    def coalesced():
        with dist._coalescing_manager(None, data.device, async_ops=True) as manager:
            dist.isend(data, peer)
            dist.irecv(column, peer)
        return manager.works

    def apart():
        received = dist.irecv(column, peer)
        time.sleep(0.1)  # A send that waits for no other message would be launched by now.
        return received, dist.isend(data, peer)

    for work in batch():  # The first message to or from a peer goes alone.
        work.wait()
    patient = dict.fromkeys(("_MATCHED_SECONDS", "_UNMATCHED_SECONDS"), PATIENCE)
    for exchange in (batch, coalesced):
        column.fill_(9)
        dist.barrier()
        with mock.patch.multiple("aiocoll._cuda.launch_thread", **patient), stalled():
            for work in apart() if rank else exchange():
                work.wait()
        assert column.tolist() == [peer, peer]
        assert rank or len(simulator.kernels()[-1]) == 2


@scenario
def a_future_ends_early_and_orders_its_callbacks(rank):
    for total in (gpu(1, 2), strided(1, 2), gpu(1, 2, dtype=torch.float16)):
        reader = torch.cuda.Stream()
        with stalled():
            future = dist.all_reduce(total, async_op=True).get_future()
            tripled = future.then(lambda done: done.value()[0] * 3)
            with torch.cuda.stream(reader):
                seen = tripled.wait() + future.wait()[0]
        with torch.cuda.stream(reader):
            assert seen.tolist() == [8, 16]


@scenario
def a_mismatch_is_raised_by_its_own_wait_and_future(rank):
    with pytest.raises(aiocoll.MismatchError):
        dist.all_reduce(gpu(*[1] * (1 + rank)))
    with pytest.raises(RuntimeError, match="MismatchError"):
        dist.all_reduce(gpu(*[1] * (1 + rank)), async_op=True).get_future().wait()
    dist.barrier()


@scenario
def functional_collectives_leave_the_host_free(rank):
    data, ops = gpu(1, 2), torch.ops._c10d_functional
    name = dist.group.WORLD.group_name
    with stalled():
        total = ops.wait_tensor(ops.all_reduce(data, "sum", name))
        gathered = ops.wait_tensor(ops.all_gather_into_tensor(total, 2, name))
        share = ops.wait_tensor(ops.reduce_scatter_tensor(gathered, "avg", 2, name))
    assert share.tolist() == [2, 4]


@scenario
def no_context_is_started_on_another_gpu(rank):
    assert simulator.contexts() == [rank]


@scenario
def the_memory_of_a_step_is_not_reused_before_it(rank):
    group, column = dist.new_group(), strided(1, 2)
    work = dist.all_reduce(column, group=group, async_op=True)
    assert eventually(work._operation.done)
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
    group._backend._gpu._with_steps.clear()  # As when the group is aborted and dropped.
    address = column.data_ptr()
    del work, column
    assert eventually(lambda: not simulator.is_live(address))
    dist.destroy_process_group(group)


def late_failure(rank):
    """A group in which an allreduce has been waited for, and has then failed on the GPU."""
    group, total = dist.new_group(), gpu(1)
    dist.all_reduce(total, group=group)
    dist.barrier(group)
    aborts = simulator.calls("ncclCommAbort")
    with stalled():
        work = dist.all_reduce(total, group=group, async_op=True)
        work.wait()
        dist.group.WORLD.monitored_barrier()
        if rank:
            group.abort()
        dist.group.WORLD.monitored_barrier()
        if not rank:
            assert eventually(lambda: simulator.calls("ncclCommAbort") > aborts)
    assert eventually(work.is_completed)
    return group


@scenario
def a_failure_after_the_wait_is_raised_later(rank):
    def call(group):
        dist.all_reduce(gpu(1), group=group, async_op=True)

    for use in (call, dist.barrier, dist.destroy_process_group):
        group = late_failure(rank)
        if not rank:
            assert eventually(lambda group=group: group._backend.late_failure)
            with pytest.raises(dist.DistBackendError) as raised:
                use(group)
            assert "whose wait() had returned" in raised.value.__notes__[0]
        dist.destroy_process_group(group)


def make_model(dtype=torch.float32):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)
    return torch.nn.Sequential(*layers).to(dtype)


def check_training(rank, wrap, dtype=torch.float32, read=lambda grad: grad):
    """Its second pass runs with the GPU stalled, and gives the gradients of the whole batch."""
    plain = make_model(dtype)
    model, data = wrap(copy.deepcopy(plain).cuda()), torch.randn(2, 3, 4, dtype=dtype)
    plain(data).square().mean().backward()
    rows = data[rank].cuda()

    def step():
        model.zero_grad()
        model(rows).square().mean().backward()

    step()
    step()  # DDP rebuilds its buckets here, and reads their sizes on the host.
    with stalled():
        step()
    for seen, wanted in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(read(seen.grad).cpu(), wanted.grad, atol=2e-3, rtol=2e-2)


@scenario
def ddp_and_its_hooks(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    def python_hook(model):
        (model := DistributedDataParallel(model)).register_comm_hook(None, fp16_compress_hook)
        return model

    def builtin_hook(model):
        model = DistributedDataParallel(model)
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        return model

    for wrap in (DistributedDataParallel, python_hook, builtin_hook):
        check_training(rank, wrap)
    check_training(rank, DistributedDataParallel, torch.float16)


@scenario
def fsdp2(rank):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")

    def shard(model):
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        return model

    check_training(rank, shard, read=lambda grad: grad.full_tensor())


@scenario
def tensor_parallelism(rank):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import parallel

    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    plain, data = make_model(), torch.randn(3, 4)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model, rows = parallel.parallelize_module(copy.deepcopy(plain).cuda(), mesh, plan), data.cuda()
    plain(data).square().mean().backward()
    with stalled():
        model(rows).square().mean().backward()
    for seen, wanted in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(seen.grad.full_tensor().cpu(), wanted.grad)


@scenario
def a_pipeline(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def loss(output, target):
        return (output - target).square().mean()

    plain, data, target = make_model(), torch.randn(4, 4), torch.randn(4, 2)
    layers = slice(2, 3) if rank else slice(2)
    model = copy.deepcopy(plain)[layers].cuda()
    stage = PipelineStage(model, rank, 2, torch.device("cuda", rank))
    schedule = Schedule1F1B(stage, 2, loss)
    loss(plain(data), target).backward()
    arguments, named = ((), {"target": target.cuda()}) if rank else ((data.cuda(),), {})
    schedule.step(*arguments, **named)
    model.zero_grad()
    with stalled():
        schedule.step(*arguments, **named)
    for seen, wanted in zip(model.parameters(), plain[layers].parameters(), strict=True):
        torch.testing.assert_close(seen.grad.cpu(), wanted.grad)


@scenario
def a_process_may_end_with_a_message_on_its_gpu(rank):
    """The last one. The sender leaves with no ``destroy_process_group``."""
    data = gpu(rank)
    dist.all_reduce(gpu(0))
    dist.barrier()
    if rank:
        simulator.delay(0.5, torch.cuda.current_stream(), rank)
        return dist.send(data, 0)
    dist.recv(data, 1)
    dist.destroy_process_group()
    assert data.item() == 1
