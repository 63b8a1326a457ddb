"""The one job, of two ranks, whose results test_adapters.py examines.

It never imports `aiocoll.torch` where torch can find the backend itself.
"""

import copy
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from job_outcomes import attempt, failure
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

N = 2
NATIVE = torch.__version__ >= "2.14"
CPU, PATIENT = torch.device("cpu"), timedelta(seconds=60)


def own(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape) + 10 * dist.get_rank()


def is_mixed(group):
    return "," in dist.get_backend(group)


def every_call(group, make=own):
    """Makes each collective and message on what ``make`` gives, and gives what they wrote."""
    rank = dist.get_rank()
    total, spread, reduced, part, piece, letter, note = (make(2) for _ in range(7))
    whole, swapped = make(2 * N), make(2 * N)
    everyone, gathered = [make(2) for _ in range(N)], [make(2) for _ in range(N)]
    dist.all_reduce(total, dist.ReduceOp.MAX, group)
    dist.broadcast(spread, 1, group)
    dist.reduce(reduced, 1, group=group)
    dist.all_gather(everyone, make(2), group)
    group._allgather_base(whole, make(2)).wait()
    dist.gather(make(2), gathered if rank == 1 else None, 1, group)
    dist.scatter(part, [make(2) for _ in range(N)] if rank == 1 else None, 1, group)
    group._reduce_scatter_base(piece, make(2 * N)).wait()
    dist.all_to_all_single(swapped, make(2 * N), group=group, async_op=True).wait()
    dist.barrier(group)
    options = dist.ReduceScatterOptions()
    group.reduce_scatter_tensor_coalesced([make(2)], [make(2 * N)], options).wait()
    for tag, (into, source) in enumerate([(letter, 1 - rank), (note, None)]):
        sent = dist.isend(make(2), 1 - rank, group, tag)
        dist.irecv(into, source, group, tag).wait()
        sent.wait()
    rooted = [reduced, *gathered] if rank == 1 else []
    return [total, spread, part, piece, letter, note, whole, swapped, *everyone, *rooted]


class Listing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.operators.append(operator.name())
        return operator(*args, **(kwargs or {}))


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        made = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return operator(*args, **kwargs)


def under_a_mode(group):
    with Listing() as mode:
        return every_call(group), mode.operators


def comm_debug_mode(group):
    from torch.distributed.tensor.debug import CommDebugMode

    with CommDebugMode() as mode:
        dist.all_reduce(own(2), group=group)
        total = functional.all_reduce(own(2), "sum", group) + 0
    return total, sorted((str(name), count) for name, count in mode.get_comm_counts().items())


def profiled(group):
    with torch.profiler.profile() as profile:
        results = every_call(group)
    names = [event.name for event in profile.events()]
    titled = f"{group._get_backend(CPU).name()}:all_reduce" in names or is_mixed(group)
    return results, [name for name in names if name.startswith("c10d::")], titled


def subclasses(group):
    return [each.inner for each in every_call(group, lambda *shape: Wrapper(own(*shape)))]


def meta_and_fake_tensors(group):
    from torch._subclasses import FakeTensorMode

    outcomes = []
    if dist.get_rank() == 0:  # So nothing may be sent.
        outcomes.append(failure(lambda: dist.all_reduce(own(2).to("meta"), group=group)) is None)
        with FakeTensorMode():
            outcomes.append(failure(lambda: dist.broadcast(torch.ones(2), 0, group)) is None)
    dist.all_reduce(total := own(3), group=group)
    return outcomes, total


def handles(group):
    def poll():
        work = dist.all_reduce(own(2), group=group, async_op=True)
        deadline = time.monotonic() + PATIENT.seconds
        while not work.is_completed():
            assert time.monotonic() < deadline
            time.sleep(0.001)
        sent = dist.isend(own(2), 1 - dist.get_rank(), group)
        source = dist.recv(own(2), group=group)
        sent.wait()
        return work.result(), work.get_future().wait(), source

    with Listing():
        watched = poll()
    return poll(), watched


def overloads(group):
    total, spread, everyone = own(2), own(2), [own(2) for _ in range(N)]
    group.allreduce(total, op=dist.ReduceOp.MAX).wait()
    group.allreduce([total]).wait()
    group.broadcast(spread, root=1).wait()
    group.allgather(everyone, own(2)).wait()
    group.reduce(reduced := own(2), dist.get_world_size() - 1).wait()
    group.barrier().wait()
    return total, spread, everyone, reduced * dist.get_rank()


def sums_that_ranks_make_in_different_ways(group):
    forms = own(6), own(2, 3), torch.nn.Parameter(own(6)), own(6), own(6)
    for turn, tensor in enumerate(forms[dist.get_rank() :][:4]):
        if turn == 3 and dist.get_rank() == 0:
            with Listing():
                dist.all_reduce(tensor, group=group)
        else:
            dist.all_reduce(tensor, group=group)
    return [each.detach() for each in forms]


def calls_of_compiled_code(group):
    operators, whole, total = torch.ops._c10d_functional, own(2 * N), own(2)
    operators.all_gather_into_tensor_out(own(2), N, group.group_name, out=whole)
    operators.wait_tensor(whole)
    count, counts = torch._C._distributed_c10d._get_work_registry_size, []
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(own(2), group=group)
        counts.append(count())
        dist.all_reduce(total, group=group, async_op=True)
        counts.append(count())
        return whole, operators.wait_tensor(total).clone(), counts


def gradients(group, prepare):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
    run = made if (made := prepare(model)) is not None else model
    for step in range(3):
        run(own(1, 2) + step).sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def compiled(group):
    def twice_the_sum(t):
        dist.all_reduce(t := t * 2, group=group)
        return t

    torch._dynamo.reset()
    whole = torch.compile(twice_the_sum, backend="eager", fullgraph=True)(own(2))
    return whole, gradients(group, lambda model: torch.compile(model, backend="eager"))


def built_in_hooks(group):
    kinds = dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS
    return [gradients(group, lambda m, k=k: m._register_builtin_comm_hook(k)) for k in kinds]


def uneven_inputs(group):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + dist.get_rank()):
            model(own(1, 2)).sum().backward()
    return model.module.weight.grad


def sequence_numbers(group):
    # A mixed group gives those of whichever backend torch has made its default.
    counter = group._get_backend(CPU) if is_mixed(group) else group
    before = counter._get_sequence_number_for_group()
    dist.all_reduce(own(2), group=group)
    dist.broadcast(own(2), 0, group)
    return counter._get_sequence_number_for_group() - before


def gather_single(group):
    if not NATIVE:
        return None
    whole = own(2 * N)
    root = dist.get_rank() == 1
    if dist.get_backend(group) == "gloo":  # Which lacks it.
        dist.gather(own(2), list(whole.chunk(N)) if root else None, 1, group)
    else:
        dist.gather_single(own(2), whole if root else None, 1, group)
    return whole


def hooks(group):
    if not NATIVE:
        return None
    names = []
    group.register_pre_hook(7, lambda call: names.append(str(call.name)))
    dist.all_reduce(own(2), group=group)
    group.unregister_pre_hook(7)
    return names


AS_OVER_GLOO = [
    calls_of_compiled_code,
    every_call,
    overloads,
    handles,
    sums_that_ranks_make_in_different_ways,
    under_a_mode,
    comm_debug_mode,
    profiled,
    subclasses,
    meta_and_fake_tensors,
    compiled,
    built_in_hooks,
    uneven_inputs,
    sequence_numbers,
    gather_single,
    hooks,
]


def settings():
    group = dist.new_group([0, 1], timeout=PATIENT)
    options = group._get_backend(CPU).options
    before = options.backend, options._timeout.seconds, options.global_ranks_in_group
    group.set_timeout(2 * PATIENT)
    return before, copy.deepcopy(options)._timeout.seconds, [d.type for d in group._device_types]


def scaled_sum_under_a_mode():
    with Listing():
        dist.all_reduce(total := own(1), dist._make_nccl_premul_sum(0.5))
    return total.item()


def monitored_barriers():
    group, rank = dist.new_group(timeout=PATIENT), dist.get_rank()
    barrier = (lambda *a: dist.monitored_barrier(group, *a)) if NATIVE else group.monitored_barrier
    pending = dist.all_reduce(own(2), group=group, async_op=True) if rank == 1 else None
    barrier(PATIENT)
    (pending or dist.all_reduce(own(2), group=group, async_op=True)).wait()
    brief = timedelta(milliseconds=50)
    failures = [
        failure(lambda all_=all_: barrier(brief, all_)) for all_ in (False, True) if not rank
    ]
    dist.barrier()
    return failures or [failure(lambda: barrier(PATIENT))]


def regrouped(folder):
    world, rank = dist.group.WORLD, dist.get_rank()
    turned, alone = world.split_group([1, 0]), world.split_group([1])
    turned.broadcast(spread := own(1), 0).wait()
    store = dist.FileStore(f"{folder}/merged", N)
    merged = world.split_group([rank], group_name="half").merge_remote_group(store, N, PATIENT, "m")
    merged.allreduce(total := own(1)).wait()
    return turned.rank(), spread.item(), alone and alone.size(), total.item()


def mixes():
    def serving(backends):
        group = dist.new_group(backend=backends, timeout=PATIENT)
        dist.all_reduce(total := own(1), group=group)
        return [group._get_backend(d).name() for d in group._device_types], total.item()

    seen = {}
    for backends in ("cpu:aiocoll", "cpu:gloo,cuda:aiocoll", "cpu:aiocoll,cuda:gloo"):
        try:
            names, total = serving(backends)
            seen[backends] = sorted(names), total
        except ValueError as error:
            seen[backends] = str(error)
            # The error holds the Gloo that torch made first, which a peer may still connect to.
            dist.barrier()
    if NATIVE:
        seen["two plugins"] = failure(lambda: serving("cpu:aiocoll,cuda:fake"))
    return seen


def everything(folder):
    torch.set_num_threads(1)
    seen = {"imported": "aiocoll.torch" in sys.modules}
    if not NATIVE:
        import aiocoll.torch  # noqa: F401

    rank = int(os.environ["AIOCOLL_RANK"])
    dist.init_process_group("aiocoll", f"file://{folder}/store", PATIENT, N, rank)
    groups = {"aiocoll": dist.group.WORLD, "gloo": dist.new_group(backend="gloo", timeout=PATIENT)}
    for name in ("gloo", "aiocoll", *["mixed"] * NATIVE):
        if name == "mixed":  # Last, since it changes torch's handles.
            groups[name] = dist.new_group(backend="cpu:aiocoll,cuda:gloo", timeout=PATIENT)
        seen[name] = {case.__name__: attempt(case, groups[name]) for case in AS_OVER_GLOO}
    seen["gloo afterwards"] = {
        c.__name__: attempt(c, groups["gloo"]) for c in (every_call, handles)
    }
    seen["settings"], seen["monitored"] = attempt(settings), attempt(monitored_barriers)
    seen["scaled"] = attempt(scaled_sum_under_a_mode)
    seen["regrouped"], seen["mixes"] = attempt(regrouped, folder), attempt(mixes)
    dist.barrier()
    dist.destroy_process_group()
    return seen
