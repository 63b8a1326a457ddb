"""The sum allreduces in place that several tables time."""

from benchmarks.harness import Bench, Contender


def awaited(group, t, name: str = "aiocoll") -> Contender:
    async def repeat(calls: int) -> None:
        for _ in range(calls):
            await group.allreduce(t)

    return Contender(name, repeat)


def on_mpi(bench: Bench, t, name: str = "mpi4py") -> Contender:
    from mpi4py import MPI

    comm, in_place = bench.comm, MPI.IN_PLACE

    async def repeat(calls: int) -> None:
        for _ in range(calls):
            comm.Allreduce(in_place, t)

    return Contender(name, repeat, bound=True)


def on_torch(bench: Bench, t, name: str, group=None) -> Contender:
    import torch

    all_reduce, tensor = bench.gloo.all_reduce, torch.from_numpy(t)

    async def repeat(calls: int) -> None:
        for _ in range(calls):
            all_reduce(tensor, group=group)

    return Contender(name, repeat)
