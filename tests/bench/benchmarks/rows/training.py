"""A training step of a 25-million-parameter MLP, 2 ranks, a batch of 16 each: against DDP on Gloo.

A step is zero_grad, forward, backward and plain SGD, on one thread a rank. DDP has its defaults.
"""

from benchmarks.harness import Bench, Contender, median_ms, median_ratio
from benchmarks.report import Row, Target

RANKS = 2
WIDTH, LAYERS, BATCH = 2048, 6, 16
PEER = "DDP over gloo"


def make_model():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


async def measure(bench: Bench):
    import torch
    from torch.nn.parallel import DistributedDataParallel

    from aiocoll.torch import DistributedOptimizer

    torch.set_num_threads(1)
    dist = bench.gloo
    over_aiocoll = dist.new_group(backend="aiocoll")
    generator = torch.Generator().manual_seed(1)
    inputs, targets = torch.randn(2, RANKS * BATCH, WIDTH, generator=generator)
    mine = slice(bench.group.rank, None, RANKS)
    trained = []

    def contender(name: str, model, wrap=lambda optimizer: optimizer) -> Contender:
        optimizer = wrap(torch.optim.SGD(model.parameters(), lr=0.01))

        async def repeat(calls: int) -> None:
            for _ in range(calls):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(inputs[mine]), targets[mine]).backward()
                optimizer.step()
            trained[:] = model.parameters()

        return Contender(name, repeat)

    def ranks_agree(_calls: int) -> bool:
        """Their batches differ, so only averaged gradients keep their weights the same."""
        sums = bench.group.allgather_object([p.sum().item() for p in trained]).wait()
        return sums[0] == sums[1]

    contenders = [
        contender(
            "DistributedOptimizer", make_model(), lambda sgd: DistributedOptimizer(sgd, bench.group)
        ),
        contender(
            "DDP over aiocoll", DistributedDataParallel(make_model(), process_group=over_aiocoll)
        ),
        contender(PEER, DistributedDataParallel(make_model())),
    ]
    times = await bench.interleave(
        contenders, prepare=lambda: None, check=ranks_agree, most_calls=2
    )
    for name, ours in times.items():
        figures = {"step (ms)": median_ms(ours)}
        if name == PEER:
            yield Row(name, figures)
        else:
            figures["vs gloo"] = median_ratio(times[PEER], ours)
            yield Row(name, figures, Target("vs gloo", at_least=1.3))
    dist.destroy_process_group(over_aiocoll)
