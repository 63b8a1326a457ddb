"""torch.distributed calls for three ranks. Each takes a group, and returns what this rank saw."""

import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

N = 3


def of(rank, *shape, dtype=torch.float32):
    """Whole numbers, so that the order of a sum makes no difference."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 6, shape, generator=generator).to(dtype)


def own(*shape, **options):
    return of(dist.get_rank(), *shape, **options)


def writes_into_saved_tensors(group):
    """Sharded training frees a weight after the forward pass, and gathers it again."""
    x, weight, total = own(2 * N).requires_grad_(), torch.zeros(2 * N), own(2 * N)
    loss = (x * weight + x * total).sum()
    dist.all_gather_single(weight.data, own(2), group)
    dist.all_reduce(total, group=group)
    dist.broadcast(total, 0, group)
    loss.backward()
    return x.grad


def writes_that_autograd_notices(group):
    outputs = [torch.zeros(size) for size in (N, 1, N, 1, 1, 1)]
    dist.all_gather_single(outputs[0], own(1), group)
    dist.reduce_scatter_single(outputs[1], own(N), group=group)
    dist.all_to_all_single(outputs[2], own(N), group=group)
    dist.all_gather(outputs[3:], own(1), group)
    return [each._version > 0 for each in outputs]


def buffers_under_ddp(group):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    for _ in range(2):
        wrapped(own(4, 2)).square().sum().backward()
    return list(model.buffers())


def reductions(group):
    seen = []
    arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    for dtype, ops in {
        torch.float32: arithmetic,
        torch.float16: arithmetic,
        torch.bfloat16: arithmetic,
        torch.complex64: [ReduceOp.SUM],
        torch.bool: [ReduceOp.MIN, ReduceOp.MAX],
        torch.int64: [*arithmetic, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR],
    }.items():
        for op in ops:
            seen += own(2, 3, dtype=dtype), own(2, 3, dtype=dtype)
            dist.all_reduce(seen[-2], op, group)
            dist.all_reduce(seen[-1], op, group, async_op=True).wait()
    return seen


def average(group):
    t = own(4) * N
    dist.all_reduce(t, ReduceOp.AVG, group)
    return t


def odd_tensors(group):
    seen = [own(), own(0, 2), own(3, 2).t(), own(5)[2:], torch.nn.Parameter(own(2))]
    seen += own(2).requires_grad_(), own(2).requires_grad_() * 2
    for t in seen:
        dist.all_reduce(t, group=group)
        dist.all_reduce(t, group=group, async_op=True).wait()
        dist.broadcast(t, 1, group)
    return [(t.detach(), t.requires_grad) for t in seen]


def storage_stays_resizable(group):
    t = own(4)
    dist.all_reduce(t, group=group)
    t.untyped_storage().resize_(0)
    return t.untyped_storage().nbytes()


def sparse(group):
    t = (own(5, 2) * (own(5, 1) > 3)).to_sparse(1)
    dist.all_reduce(t, group=group)
    return t.to_dense()


def rooted(group):
    root = dist.get_rank() == 1
    spread, total, share = own(3), own(3), torch.zeros(2, 2)
    gathered = [torch.zeros(3) for _ in range(N)] if root else None
    dist.broadcast(spread, 1, group)
    dist.reduce(total, 1, ReduceOp.MAX, group)
    dist.gather(own(3), gathered, 1, group)
    dist.scatter(share, [of(rank, 2, 2) for rank in range(N)] if root else None, 1, group)
    return spread, total if root else None, gathered, share


def gathers(group):
    listed, joined = [torch.zeros(2, 2) for _ in range(N)], torch.zeros(2 * N, 2)
    dist.all_gather(listed, own(2, 2), group)
    dist.all_gather_single(joined, own(2, 2), group)
    return listed, joined


def reduce_scatters(group):
    first, second = torch.zeros(2, 2), torch.zeros(2, 2)
    dist.reduce_scatter_single(first, own(2 * N, 2), group=group)
    dist.reduce_scatter(second, list(own(N, 2, 2)), ReduceOp.MAX, group)
    return first, second


def all_to_alls(group):
    rank = dist.get_rank()
    even, uneven = torch.zeros(2 * N, 2), torch.zeros(rank * N, 2)
    dist.all_to_all_single(even, own(2 * N, 2), group=group)
    dist.all_to_all_single(uneven, own(3, 2), [rank] * N, [0, 1, 2], group)
    return even, uneven


def coalesced(group):
    sums, rows = [own(2), own(3, 2)], [[torch.zeros(2), torch.zeros(3)] for _ in range(N)]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        dist.all_reduce_coalesced(sums, group=group)
        dist.all_gather_coalesced(rows, [own(2), own(3)], group)
    joined = [torch.zeros(2 * N), torch.zeros(N)]
    with dist._coalescing_manager(group):
        for out in joined:
            dist.all_gather_single(out, own(len(out) // N), group)
    return sums, rows, joined


def handles(group):
    works = [dist.all_reduce(own(size), group=group, async_op=True) for size in (1, 2, 3)]
    doubled = works[2].get_future().then(lambda done: done.value()[0] * 2)
    while not works[1].is_completed():
        pass
    waited = [work.wait() for work in works]
    dist.barrier(group, async_op=True).wait()
    return doubled.wait(), works[0].get_future().wait(), works[1].result(), waited


def barrier_ends_after_earlier_collectives(group):
    before = (dist.get_rank() - 1) % N
    seen, letter = [], torch.zeros(1)
    unanswered = dist.irecv(letter, before, group, tag=9)
    for finish in (lambda work: work.wait(), lambda work: work.get_future().wait()):
        large, sparse = torch.ones(1 << 20), own(2, 2).to_sparse()
        turned = [torch.zeros(3, 2).t() for _ in range(N)]
        dist.all_reduce(large, group=group, async_op=True)
        dist.all_reduce(sparse, group=group, async_op=True)
        dist.all_gather(turned, own(2, 3), group, async_op=True)
        finish(dist.barrier(group, async_op=True))
        seen += large[-1].item(), sparse.to_dense(), [each.clone() for each in turned]
    dist.send(own(1), (dist.get_rank() + 1) % N, group, tag=9)
    unanswered.wait()
    return seen


def handle_that_only_cpp_holds(group):
    t = own(2)
    box = dist.all_reduce(t, group=group, async_op=True).boxed()
    dist.Work.unbox(box).wait()
    return t


def callback_that_blocks(group):
    def again(done):
        return dist.all_reduce(done.value()[0], group=group, async_op=True).get_future().wait()

    return dist.all_reduce(own(2), group=group, async_op=True).get_future().then(again).wait()


def messages(group):
    rank = dist.get_rank()
    after, before = (rank + 1) % N, (rank - 1) % N
    first, second, ring = torch.zeros(6), torch.zeros(1), torch.zeros(2)
    sends = [dist.isend(own(2, 3), after, group, tag=1), dist.isend(own(), after, group, tag=2)]
    dist.recv(second, before, group, tag=2)
    source = dist.recv(first, group=group, tag=1)
    batch = [
        dist.P2POp(dist.isend, own(2), after, group),
        dist.P2POp(dist.irecv, ring, before, group),
    ]
    for work in sends + dist.batch_isend_irecv(batch):
        work.wait()
    return first, second, source, ring


def objects(group):
    rank = dist.get_rank()
    mine = {"rank": rank, "set": set(range(rank * 50))}
    everyone, spread, share, letter = [None] * N, [mine], [None], [mine]
    gathered = [None] * N if rank == 2 else None
    dist.all_gather_object(everyone, mine, group)
    dist.broadcast_object_list(spread, 1, group)
    dist.gather_object(mine, gathered, 2, group)
    dist.scatter_object_list(share, ["a", "bb", "ccc"], 0, group)
    if rank == 0:
        dist.send_object_list(letter, 2, group)
    elif rank == 2:
        dist.recv_object_list(letter, 0, group)
    return everyone, spread, gathered, share, letter


def subgroup(group):
    pair, t = dist.new_group([0, 2], backend=dist.get_backend(group)), own(2)
    if dist.get_rank() != 1:
        dist.all_reduce(t, group=pair)
        dist.broadcast(t, 2, pair)
    solo = dist.new_group([1], backend=dist.get_backend(group))
    if dist.get_rank() == 1:
        dist.all_reduce(t, group=solo)
    place = dist.get_rank(pair), dist.get_world_size(pair)
    dist.barrier(group)
    dist.destroy_process_group(pair)
    return t, place


def functional_collectives(group):
    results = [
        functional.all_reduce(own(2), "sum", group),
        functional.broadcast(own(2), 1, group),
        functional.all_gather_single(own(2), 0, group),
        functional.reduce_scatter_single(own(2 * N), "sum", 0, group),
        functional.all_to_all_single(own(N), None, None, group),
        *functional.all_reduce_coalesced([own(2), own(3)], "max", group),
    ]
    dist.all_reduce(results[0], group=group)
    return [each + 0 for each in results]


SHARED_WITH_GLOO = [
    reductions,
    average,
    odd_tensors,
    storage_stays_resizable,
    sparse,
    rooted,
    gathers,
    reduce_scatters,
    all_to_alls,
    coalesced,
    handles,
    barrier_ends_after_earlier_collectives,
    handle_that_only_cpp_holds,
    callback_that_blocks,
    messages,
    objects,
    subgroup,
    functional_collectives,
    writes_into_saved_tensors,
    writes_that_autograd_notices,
    buffers_under_ddp,
]


# Gloo lacks these, so each returns what it saw and what it should have.


def uneven_lists(group):
    rank = dist.get_rank()
    gathered, share = [torch.zeros(r, 2) for r in range(N)], torch.zeros(rank + 1)
    swapped = [torch.zeros(r + rank) for r in range(N)]
    dist.all_gather(gathered, own(rank, 2), group)
    dist.reduce_scatter(share, [own(r + 1) for r in range(N)], group=group)
    dist.all_to_all(swapped, [own(r + rank) for r in range(N)], group)
    return (gathered, share, swapped), (
        [of(r, r, 2) for r in range(N)],
        sum(of(r, rank + 1) for r in range(N)),
        [of(r, r + rank) for r in range(N)],
    )


def outputs_of_other_layouts(group):
    stacked, turned = torch.zeros(N, 2), torch.zeros(2, 2 * N).t()
    dist.all_gather_single(stacked, own(2), group)
    work = dist.all_gather_single(turned, own(2, 2), group, async_op=True)
    while not work.is_completed():
        pass
    return (stacked, turned), (
        torch.stack([of(r, 2) for r in range(N)]),
        torch.cat([of(r, 2, 2) for r in range(N)]),
    )


def scaled_sums(group):
    halved, whole, total, share = dist._make_nccl_premul_sum(0.5), own(N), own(N), torch.zeros(1)
    dist.all_reduce(total, halved, group)
    dist.reduce_scatter_single(share, whole, halved, group)
    expected = sum(of(r, N) for r in range(N)) / 2
    return (total, share[0], whole), (expected, expected[dist.get_rank()], own(N))


def batch_on_a_device(group):
    t = own(2)
    with dist._coalescing_manager(group, t.device, async_ops=True) as batch:
        dist.all_reduce(t, group=group)
    batch.wait()
    return t, sum(of(r, 2) for r in range(N))


BEYOND_GLOO = [uneven_lists, outputs_of_other_layouts, scaled_sums, batch_on_a_device]
