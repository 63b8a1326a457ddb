from snippets import Page

import aiocoll

page = Page("docs/training.md")
page.cannot_run("Accelerator", "Only `make test-frameworks` installs accelerate. It runs this")


def run_seeded(block, rank):
    """Each rank has other weights and data."""
    import torch

    torch.manual_seed(rank)
    return block.run()


def gathered(tensors):
    return aiocoll.get_group("snippets").allgather_object([t.tolist() for t in tensors]).wait()


@page.on_ranks("clip_grad_norm_", torch=True)
def optimizer(block, rank):
    first, second = gathered(run_seeded(block, rank).model.parameters())
    assert first == second


@page.on_ranks("optimizer.join(scheduler)", torch=True)
def uneven_batches(block, rank):
    after = run_seeded(block, rank)
    first, second = gathered(after.model.parameters())
    assert first == second
    assert after.scheduler.last_epoch == 4


@page.on_ranks("pipeline.train(", torch=True)
def pipeline(block, rank):
    after = run_seeded(block, rank)
    assert after.stage.weight.grad.any()
    if rank == 0:
        assert after.losses is None
    else:
        assert len(after.losses) == 3
        assert [each.shape for each in after.outputs] == [(5, 1), (5, 1), (2, 1)]


@page.on_ranks("total.sum().backward", torch=True)
def differentiable(block):
    block.run()  # It asserts the gradient.


@page.on_ranks("DistributedDataParallel", torch=True)
def process_group(block, rank, folder):
    place = f'("aiocoll", "file://{folder}/store", rank={rank}, world_size=2)'
    model = run_seeded(block.replacing({'("aiocoll")': place}), rank).model
    first, second = gathered(each.grad for each in model.parameters())
    assert first == second


@page.on_ranks("stage_group=halves", ranks=4, torch=True)
def split_stages(block, rank):
    outputs = run_seeded(block, rank).outputs
    results = gathered(each[0] for each in outputs if each)
    assert [len(each) for each in results] == [0, 0, 4, 4]
    assert results[2] == results[3]
