"""Lightning's Trainer and Fabric."""

import lightning
import pytest
import torch
import torchmetrics
from jobs import TIMEOUT, assert_death_is_named, assert_same_as_gloo, die
from lightning.fabric.strategies import DDPStrategy as FabricStrategy
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from models import assert_trained_alike, dataset, network
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self, fatal_step):
        super().__init__()
        self.network = network()
        self.error = torchmetrics.MeanAbsoluteError()
        self.outputs = torchmetrics.CatMetric()
        self.fatal_step = fatal_step
        self.losses, self.gathered = [], []

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def training_step(self, batch):
        if self.global_step == self.fatal_step:
            die()
        loss = mse_loss(self.network(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.losses.append(loss.item())
        return loss

    # On any backend but Gloo, Trainer.test runs these under torch.inference_mode.
    def validation_step(self, batch):
        output = self.network(batch[0])
        self.error(output, batch[1])
        self.outputs(output[: 1 + self.global_rank])
        self.log("error", self.error)
        self.log("held_out", mse_loss(output, batch[1]), sync_dist=True)
        self.log("largest", output.max(), reduce_fx="max", sync_dist=True)
        self.gathered.append(self.all_gather(output))

    def on_validation_epoch_end(self):
        self.gathered.append(self.outputs.compute())
        self.outputs.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end


def with_trainer(backend, size, fatal_step=None):
    module = Module(fatal_step)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=size,
        strategy=DDPStrategy(process_group_backend=backend, timeout=TIMEOUT),
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=[ModelCheckpoint(monitor="held_out"), EarlyStopping("held_out")],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    held_out = DataLoader(dataset(18, seed=1), batch_size=4)
    trainer.fit(module, DataLoader(dataset(42), batch_size=4), held_out)
    metrics = dict(trainer.callback_metrics)
    assert {"loss_step", "loss_epoch", "held_out", "largest", "error"} <= set(metrics)
    return {
        "metrics": metrics,
        "test": trainer.test(module, held_out, ckpt_path="best", verbose=False),
        "losses": module.losses,
        "gathered": module.gathered,
        "weights": module.network.state_dict(),
    }


def with_fabric(backend):
    strategy = FabricStrategy(process_group_backend=backend, timeout=TIMEOUT)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
    with fabric.rank_zero_first():
        batches = fabric.setup_dataloaders(DataLoader(dataset(48), batch_size=4))
    losses = []
    for step, (inputs, targets) in enumerate(batches):
        with fabric.no_backward_sync(model, enabled=step % 2 == 0):
            output = fabric.all_gather(model(inputs), sync_grads=True)
            loss = mse_loss(output, fabric.all_gather(targets))
            fabric.backward(loss)
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(fabric.all_reduce(loss.detach() + fabric.global_rank))
    fabric.save("checkpoint", {"model": model})
    return {
        "losses": losses,
        "integers": fabric.all_reduce({"up": 3 * fabric.global_rank, "down": -fabric.global_rank}),
        "broadcast": fabric.broadcast([fabric.global_rank], src=1),
        "weights": fabric.load("checkpoint")["model"],
    }


@pytest.mark.parametrize(("size", "tolerance"), [(2, 0), (3, 1e-5)])
def test_trainer(size, tolerance):
    ranks = assert_same_as_gloo(with_trainer, size, size, tolerance=tolerance)
    assert_trained_alike([each["weights"] for each in ranks])


def test_fabric():
    ranks = assert_same_as_gloo(with_fabric, 2)
    assert_trained_alike([each["weights"] for each in ranks])


def test_a_rank_that_dies_under_the_trainer_is_named():
    assert_death_is_named(with_trainer, 3, 3, 2)
