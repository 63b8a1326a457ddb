"""Forms of torch.distributed's calls that Gloo accepts, on three ranks that differ in them.

Each takes a group, and returns what this rank saw.
"""

import os
import pickle
import time
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from distributed_calls import N, of, own
from distributed_job import attempt
from torch.distributed import ReduceOp

import aiocoll.torch  # noqa: F401

SHAPES = [(6,), (2, 3), (1, 3, 2)], [(), (1,), (1, 1)], [(0,), (2, 0), (0, 3)]
INTEGERS = torch.int8, torch.uint8, torch.int32, torch.int64


def pick(*choices):
    return choices[dist.get_rank()]


def blanks(like, count=N):
    return [torch.zeros_like(like) for _ in range(count)]


def moved(t, group):
    """``t`` through every collective that only moves data."""
    root = dist.get_rank() == 1
    spread, share, listed, swapped = t.clone(), torch.zeros_like(t), blanks(t), blanks(t)
    gathered, parts = blanks(t) if root else None, [t, torch.zeros_like(t), t.clone()]
    dist.broadcast(spread, 1, group)
    dist.all_gather(listed, t, group)
    dist.gather(t, gathered, 1, group)
    dist.scatter(share, parts if root else None, 1, group)
    dist.all_to_all(swapped, parts, group)
    return spread, share, listed, gathered, swapped


def shapes_in_reductions(group):
    seen = []
    for shapes in SHAPES:
        shape = pick(*shapes)
        total, at_root, share = own(*shape), own(*shape), torch.zeros(shape)
        several = [own(*shape), own(*pick(*reversed(shapes)))]
        dist.all_reduce(total, group=group)
        dist.reduce(at_root, 2, ReduceOp.MAX, group)
        dist.reduce_scatter(share, [own(*shape) + r for r in range(N)], group=group)
        dist.all_reduce_coalesced(several, group=group)
        seen.append((total, pick(None, None, at_root), share, several))
    share = torch.zeros(pick((4,), (2, 2), (1, 4)))
    dist.reduce_scatter_single(share, own(N * len(share), *share.shape[1:]), group=group)
    return seen, share


def shapes_in_the_other_collectives(group):
    seen = [moved(own(*pick(*shapes)), group) for shapes in SHAPES]
    t = own(*pick((4,), (2, 2), (1, 4)))
    joined, swapped = torch.cat(blanks(t)), torch.zeros(pick((12,), (3, 4), (6, 2)))
    dist.all_gather_single(joined, t, group)
    dist.all_to_all_single(swapped, own(*pick((6, 2), (12,), (3, 2, 2))), group=group)
    return seen, joined, swapped


def dtypes_with_the_same_bytes(group):
    numbers = own(4).view(pick(torch.float32, torch.uint8, torch.int64))
    flags = (own(4) > 2).to(pick(torch.bool, torch.uint8, torch.int8))
    joined, swapped = torch.cat(blanks(numbers)), torch.cat(blanks(numbers))
    dist.all_gather_single(joined, numbers, group)
    dist.all_to_all_single(swapped, joined, group=group)
    either = (own(8) > 4).to(pick(torch.bool, torch.uint8, torch.bool))
    dist.all_reduce(either, ReduceOp.MAX, group)
    return moved(numbers, group), moved(flags, group), joined, swapped, either


def complex_against_real(group):
    def make():
        return pick(torch.view_as_complex(own(3, 2)), own(3, 2), own(6))

    total, mean, direct, spread, listed = make(), make() * N, make(), make(), blanks(make())
    dist.all_reduce(total, group=group)
    dist.all_reduce(mean, ReduceOp.AVG, group)
    group.allreduce([direct]).wait()
    dist.broadcast(spread, 0, group)
    dist.all_gather(listed, make(), group)
    return total, mean, direct, spread, listed


def reductions_of_bools(group):
    seen = []
    for name in "SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR":
        t = (torch.arange(8) >> dist.get_rank() & 1).bool()
        dist.all_reduce(t, getattr(ReduceOp, name), group)
        seen.append(t.view(torch.uint8) != 0)  # Gloo's sum leaves bytes that are not 0 or 1.
    return seen


def means_of_integers(group):
    """Gloo refuses these, so its callers sum and divide. Lightning does so like this."""
    native = dist.get_backend(group) == "aiocoll"
    op, seen = ReduceOp.AVG if native else ReduceOp.SUM, []
    for dtype in (*INTEGERS, torch.bool):
        values = (own(2 * N) - (0 if dtype is torch.uint8 else 4)).to(dtype)
        whole, at_root, turned = values.clone(), values.clone(), values.clone().view(2, N).t()
        several, share, listed = [values.clone(), values.clone()], *blanks(values[:2], 2)
        uneven = torch.zeros(dist.get_rank() + 1, dtype=dtype)
        dist.all_reduce(whole, op, group)
        dist.all_reduce(turned, op, group, async_op=True).wait()
        dist.reduce(at_root, 0, op, group)
        dist.all_reduce_coalesced(several, op, group)
        dist.reduce_scatter_single(share, values, op, group)
        dist.reduce_scatter(listed, list(values.split(2)), op, group)
        dist.reduce_scatter(uneven, list(values.split([1, 2, 3])), op, group)
        results = [whole, turned, *several, share, listed, uneven, *pick([at_root], [], [])]
        seen += results if native else [each.copy_(each / N) for each in results]
    return seen


def one_gather_in_several_forms(group):
    t, rows = own(4), torch.zeros(N, 4)
    halves = list(t.split([1, 3]))
    pick(
        lambda: dist.all_gather(list(rows), t, group),
        lambda: dist.all_gather_single(rows.view(-1), t, group),
        lambda: dist.all_gather_coalesced([list(r.split([1, 3])) for r in rows], halves, group),
    )()
    return rows


def coalesced_lists_divided_differently(group):
    sizes = pick([6], [2, 4], [1, 0, 5])
    sums, parts = [each.clone() for each in own(6).split(sizes)], own(6).split(sizes)
    dist.all_reduce_coalesced(sums, group=group)
    single = own(6)
    if dist.get_rank():
        dist.all_reduce_coalesced(list(single.split(sizes)), group=group)
    else:
        dist.all_reduce(single, group=group)
    parts = [part for part in parts if len(part)]
    joined = [torch.zeros(N * len(part)) for part in parts]
    with dist._coalescing_manager(group):
        for out, part in zip(joined, parts, strict=True):
            dist.all_gather_single(out, part, group)
    return sums, single, joined


def split_sizes_on_some_ranks(group):
    equal, uneven = pick(None, [2] * N, None), pick(None, [2, 0, 1], [2, 1, 3])
    seen, works = [], []
    for step, (sizes, wait) in enumerate([(equal, True), (uneven, True), *[(uneven, False)] * 8]):
        t = own(sum(sizes or [2] * N)) + step
        seen.append(torch.zeros_like(t))
        works.append(dist.all_to_all_single(seen[-1], t, sizes, sizes, group, not wait))
    dist.all_reduce(torch.ones(1), group=group)
    for work in pick(works, works[::-1], works):
        assert work is None or work.wait()
    seen.append(torch.zeros(N, 2))
    if dist.get_rank() == 1:
        dist.all_to_all(list(seen[-1]), list(own(N, 2)), group)
    else:
        dist.all_to_all_single(seen[-1], own(N, 2), group=group)
    return seen


def a_rank_that_waits_last(group):
    """Its part in an all-to-all must not need its wait(), even in a group's first such call."""
    group = dist.new_group(backend=dist.get_backend(group))
    out, sizes = torch.zeros(N), pick(None, [1] * N, None)
    work = dist.all_to_all_single(out, own(N), sizes, sizes, group, async_op=True)
    if dist.get_rank():
        work.wait()
    dist.all_reduce(torch.ones(1), group=group)
    work.wait()
    return out


def repeated_outputs(group):
    root = dist.get_rank() == 0
    listed, gathered, swapped, twice, t = *blanks(own(2), 3), own(2), own(2)
    overlapping, coalesced = torch.zeros(N + 1), torch.zeros(2)
    dist.all_gather([listed] * N, own(2), group)
    dist.all_gather([t] * N, t, group)
    dist.all_gather([overlapping[r : r + 2] for r in range(N)], own(2), group)
    dist.gather(own(2), [gathered] * N if root else None, 0, group)
    dist.all_to_all([swapped] * N, list(own(N, 2)), group)
    dist.all_gather_coalesced([[coalesced]] * N, [own(2)], group)
    dist.all_reduce_coalesced(pick([twice, twice], [twice, own(2)], [twice, twice]), group=group)
    return listed, t, overlapping, gathered, swapped, coalesced, twice


def outputs_that_hold_the_input(group):
    rank = dist.get_rank()
    joined, whole, parts = own(N, 2).view(-1), own(2 * N), list(own(N, 2))
    dist.all_gather_single(joined, joined[2 * rank : 2 * rank + 2], group)
    dist.reduce_scatter_single(whole[2 * rank : 2 * rank + 2], whole, group=group)
    dist.reduce_scatter(parts[rank], parts, group=group)
    return joined, whole, parts


def other_layouts(group):
    seen = []
    for make in (
        lambda: own(3, 2).t(),
        lambda: own(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        lambda: own(4)[::2][:1],
    ):
        total, at_root, spread, several = make(), make(), make(), [make(), make()]
        dist.all_reduce(total, group=group)
        dist.reduce(at_root, 0, group=group)
        dist.broadcast(spread, 2, group)
        dist.all_reduce_coalesced(several, group=group)
        listed = blanks(make())
        dist.all_gather(listed, make().contiguous(), group)
        seen.append((total, pick(at_root, None, None), spread, several, listed))
    columns, share = torch.zeros(2, N), torch.zeros(2, 2)
    dist.all_gather(list(columns.t()), own(2), group)
    dist.reduce_scatter_single(share.t(), own(2 * N, 2), group=group)
    with torch.inference_mode():
        frozen = own(3, 2).t()
        dist.all_reduce(frozen, group=group)
    return seen, columns, share, frozen.clone()


def several_tensors_for_each_rank(group):
    def pair():
        return [own(2, 2), own(2, 2) + 1]

    sums, least, spread, sparse = pair(), pair(), pair(), [each.to_sparse() for each in pair()]
    lists, options = [blanks(own(2, 2), 2 * N) for _ in range(2)], dist.BroadcastOptions()
    options.rootRank, options.rootTensor = 2, 1
    group.allreduce(sums).wait()
    group.allreduce(least, ReduceOp.MIN).wait()
    group.broadcast(spread, options).wait()
    group.allgather(lists, pair()).wait()
    (work := group.allreduce(sparse)).wait()
    return sums, least, spread, lists, [each.to_dense() for each in (*sparse, *work.result())]


def sparse_with_few_or_repeated_entries(group):
    indices = torch.tensor([pick([], [1, 1, 3], [3])], dtype=torch.int64)
    t = torch.sparse_coo_tensor(indices, own(indices.shape[1], 2), (4, 2), check_invariants=True)
    dist.all_reduce(t, group=group)
    return t.to_dense(), t.is_coalesced()


def messages_into_other_buffers(group):
    after, before = (dist.get_rank() + 1) % N, (dist.get_rank() - 1) % N
    pairs = [
        (own(2), torch.full((5,), -1.0)),
        (own(0), torch.full((2,), -1.0)),
        (own(1 << 17), torch.full((2, 1 << 17), -1.0)),
        (own(2, 3), torch.zeros(3, 2)),
        (own(3), torch.zeros(13, dtype=torch.uint8)),
        (own(3, dtype=torch.uint8), torch.zeros(1, dtype=torch.int32)),
    ]
    sends = [dist.isend(message, after, group) for message, _ in pairs]
    receives = [dist.irecv(buffer, before, group) for _, buffer in pairs]
    sends.append(dist.isend(own(1), after, group, tag=1))
    source = dist.recv(from_any := torch.zeros(4), group=group, tag=1)
    for work in *reversed(receives), *sends:
        work.wait()
    return [buffer for _, buffer in pairs], source, from_any


def short_and_full_messages_keep_their_order(group):
    """Rank 0 takes them from one rank by name, and from any rank with another tag."""
    rank, lengths = dist.get_rank(), [1, 1, 3, 2, 1, 3] * 5
    buffers = torch.zeros(N, len(lengths), 3)
    if rank:
        messages = [torch.full((n,), 100.0 * rank + at) for at, n in enumerate(lengths)]
        works = [dist.isend(each, 0, group, tag=rank) for each in messages]
    else:
        works = [dist.irecv(each, 1, group, tag=1) for each in buffers[1]]
        works += [dist.irecv(each, group=group, tag=2) for each in buffers[2]]
        for work in reversed(works):
            work.wait()
    dist.all_reduce(torch.ones(1), group=group)  # The senders have not waited yet.
    for work in works if rank else []:
        work.wait()
    return buffers


def results_that_nobody_waits_for(group):
    turned, letter = torch.ones(3, 2).t(), torch.zeros(2)
    works = [
        dist.all_reduce(turned, group=group, async_op=True),
        dist.irecv(letter, (dist.get_rank() - 1) % N, group),
    ]
    dist.send(torch.ones(1), (dist.get_rank() + 1) % N, group)
    deadline = time.monotonic() + 30
    while not (letter[0] and turned.min() == N) and time.monotonic() < deadline:
        time.sleep(0.001)
    seen = turned.clone(), letter.clone()
    for work in works:
        work.wait()
    return seen


FORMS = [
    shapes_in_reductions,
    shapes_in_the_other_collectives,
    dtypes_with_the_same_bytes,
    complex_against_real,
    reductions_of_bools,
    means_of_integers,
    one_gather_in_several_forms,
    coalesced_lists_divided_differently,
    split_sizes_on_some_ranks,
    a_rank_that_waits_last,
    repeated_outputs,
    outputs_that_hold_the_input,
    other_layouts,
    several_tensors_for_each_rank,
    sparse_with_few_or_repeated_entries,
    messages_into_other_buffers,
    short_and_full_messages_keep_their_order,
    results_that_nobody_waits_for,
]


def layouts_that_gloo_would_scramble(group):
    total = pick(own(2, 3), own(2, 3).t().contiguous().t(), own(2, 3).repeat(1, 2)[:, :3])
    conjugates, values = torch.zeros(N, dtype=torch.complex64), own(1) * 1j
    dist.all_reduce(total, group=group)
    group.all_gather_single(conjugates, values.conj()).wait()
    expected = torch.cat([of(r, 1) * -1j for r in range(N)])
    return (total, conjugates), (sum(of(r, 2, 3) for r in range(N)), expected)


def gather_into_one_tensor(group):
    out = torch.zeros(N, 2) if dist.get_rank() == 1 else None
    dist.gather_single(own(*pick((2,), (2,), (1, 2))), out, 1, group)
    return out, pick(None, torch.stack([of(r, 2) for r in range(N)]), None)


BEYOND_GLOO = [layouts_that_gloo_would_scramble]
if hasattr(dist, "gather_single"):  # From torch 2.14.
    BEYOND_GLOO.append(gather_into_one_tensor)


def raised(call):
    try:
        call()
    except Exception as error:
        return pickle.loads(pickle.dumps(error))
    return None


def refusals(group):
    """What over Gloo would be wrong, hang or end the process."""
    rank, t = dist.get_rank(), torch.ones(N)
    typed, sizes = (
        t.to(pick(torch.float32, torch.int32, torch.float32)),
        pick(None, [1, 1, 2], None),
    )
    uneven = torch.ones(sum(sizes or [N]))
    seen = {
        "sizes": raised(lambda: dist.broadcast(torch.ones(pick(2, 3, 2)), 0, group)),
        "dtypes": raised(lambda: dist.all_reduce(typed, group=group)),
        "splits": raised(lambda: dist.all_to_all_single(uneven.clone(), uneven, sizes, sizes)),
        "shares": raised(lambda: dist.all_to_all_single(*blanks(torch.ones(4).double(), 2))),
        "output": raised(lambda: dist.all_gather_single(torch.ones(N * N).int(), t)),
        "sparse": raised(lambda: dist.broadcast(t.to_sparse(), 0)),
    }
    sent = dist.isend(t, (rank + 1) % N)
    seen["room"] = raised(lambda: dist.recv(torch.ones(2), (rank - 1) % N))
    seen["sent"] = raised(sent.wait)
    return seen


def failures_in_a_subgroup(_):
    pair, rank, t, seen = dist.new_group([1, 2]), dist.get_rank(), torch.ones(1), {}
    if rank:
        seen["mismatch"] = raised(lambda: dist.broadcast(torch.ones(rank), 2, pair))
        work = dist.all_reduce(torch.ones(rank), group=pair, async_op=True)
        seen["future"] = str(raised(work.get_future().wait))
    if rank == 1:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(milliseconds=50)
        seen["timeout"] = raised(lambda: pair.allreduce([t], options).wait())
    dist.barrier()
    if rank == 2:
        dist.destroy_process_group(pair)
    if rank == 1:
        seen["lost"] = raised(lambda: dist.recv(t, 2, pair))
    return seen


def everything(folder):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    rank, timeout = int(os.environ["AIOCOLL_RANK"]), timedelta(seconds=60)
    dist.init_process_group("aiocoll", f"file://{folder}/store", timeout, N, rank)
    world, gloo = dist.group.WORLD, dist.new_group(backend="gloo", timeout=timeout)
    seen = {form.__name__: (attempt(form, world), attempt(form, gloo)) for form in FORMS}
    for case in *BEYOND_GLOO, refusals, failures_in_a_subgroup:
        seen[case.__name__] = attempt(case, world)
    dist.barrier()
    dist.destroy_process_group()
    return seen
