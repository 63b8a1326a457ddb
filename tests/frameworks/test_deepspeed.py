"""DeepSpeed's ZeRO and PipelineModule."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from deepspeed.utils import safe_get_full_fp32_param
from jobs import TIMEOUT, assert_death_is_named, assert_same_as_gloo, die
from models import WIDE, assert_trained_alike, layers, network, samples
from torch.nn.functional import mse_loss

# This op serves only inference. It would be compiled first, and leave its files in /dev/shm.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
}


def with_zero(backend, stage, dtype, width, fatal_step=None):
    deepspeed.init_distributed(backend, timeout=TIMEOUT)
    # Several buckets to a step, and at stage 3 no parameter small enough to be kept whole.
    zero = {"stage": stage, "reduce_bucket_size": 8 * width}
    zero["stage3_param_persistence_threshold"] = 0
    config = CONFIG | {"zero_optimization": zero, "bf16": {"enabled": dtype == torch.bfloat16}}
    model = network(width)
    engine, *_ = deepspeed.initialize(model=model, config=config)
    losses = []
    for step in range(8):
        if step == fatal_step:
            die()
        if step == 4:
            engine.save_checkpoint("checkpoint")
            engine.load_checkpoint("checkpoint")
        inputs, targets = samples(4, seed=10 * step + dist.get_rank())
        loss = mse_loss(engine(inputs.to(dtype)), targets.to(dtype))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    weights = {name: safe_get_full_fp32_param(each) for name, each in model.named_parameters()}
    return {"losses": losses, "weights": weights}


def with_pipeline(backend, stage):
    deepspeed.init_distributed(backend, timeout=TIMEOUT)
    model = PipelineModule(layers(WIDE), num_stages=2, loss_fn=mse_loss, partition_method="uniform")
    config = CONFIG | {"zero_optimization": {"stage": stage}}
    engine, *_ = deepspeed.initialize(model=model, config=config)
    copy = engine.grid.get_data_parallel_rank()
    batches = (samples(4, seed=10 * step + copy) for step in range(10))
    losses = [engine.train_batch(batches).item() for _ in range(4)]
    return {"losses": losses, "held out": engine.eval_batch(batches), "weights": model.state_dict()}


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(
    ("size", "dtype", "width", "tolerance"),
    [(2, torch.float32, WIDE, 0), (2, torch.bfloat16, 12, 0), (3, torch.float32, 12, 1e-5)],
    ids=["float32", "bfloat16", "3 ranks"],
)
def test_zero(stage, size, dtype, width, tolerance):
    ranks = assert_same_as_gloo(with_zero, size, stage, dtype, width, tolerance=tolerance)
    assert_trained_alike([each["weights"] for each in ranks])


@pytest.mark.parametrize("stage", [0, 1], ids=["plain", "ZeRO 1"])
def test_two_copies_of_a_pipeline_of_two_stages(stage):
    ranks = assert_same_as_gloo(with_pipeline, 4, stage)
    assert_trained_alike([ranks[copy]["weights"] | ranks[2 + copy]["weights"] for copy in (0, 1)])


def test_a_rank_that_dies_under_zero_is_named():
    assert_death_is_named(with_zero, 3, 3, torch.float32, WIDE, 3)
