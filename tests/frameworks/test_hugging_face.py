"""accelerate and Hugging Face's Trainer, in a group that the script has initialised."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list
from docs.snippets import Page
from jobs import TIMEOUT, assert_same_as_gloo, outcomes, run
from models import assert_trained_alike, dataset, network
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


def with_accelerate(backend):
    dist.init_process_group(backend, timeout=TIMEOUT)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    assert accelerator.num_processes == 2
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    batches = DataLoader(dataset(42), batch_size=4, shuffle=True)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    losses, outputs = [], []
    for inputs, targets in batches:
        with accelerator.accumulate(model):
            output = model(inputs)
            loss = mse_loss(output, targets)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "mean"))
        outputs.append(accelerator.gather_for_metrics(output.detach()))
    assert len(torch.cat(outputs)) == 42
    accelerator.wait_for_everyone()
    rank = accelerator.process_index
    return {
        "losses": losses,
        "outputs": outputs,
        "padded": accelerator.pad_across_processes(torch.ones(1 + rank)),
        "broadcast": broadcast_object_list([rank], from_process=1),
        "weights": accelerator.unwrap_model(model).state_dict(),
    }


def with_trainer(backend):
    dist.init_process_group(backend, timeout=TIMEOUT)
    arguments = TrainingArguments(
        "output",
        use_cpu=True,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        num_train_epochs=2,
        logging_steps=1,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        disable_tqdm=True,
    )
    assert arguments.world_size == 2
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = LlamaForCausalLM(config)
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (23, 6))]
    trainer = Trainer(model, arguments, train_dataset=texts[:16], eval_dataset=texts[16:])
    trainer.train()
    history = trainer.state.log_history
    return {
        "losses": [entry["loss"] for entry in history if "loss" in entry],
        "held out": [entry["eval_loss"] for entry in history if "eval_loss" in entry],
        "predictions": trainer.predict(texts[16:]).predictions,
        "weights": model.state_dict(),
    }


def test_accelerate():
    ranks = assert_same_as_gloo(with_accelerate, 2)
    assert_trained_alike([each["weights"] for each in ranks])


def test_the_manual():
    def script(_):
        return Page("docs/training.md").block("Accelerator").run().accelerator.num_processes

    assert run(script, 2, "aiocoll") == [2, 2]


def test_trainer():
    first, second = assert_same_as_gloo(with_trainer, 2)
    assert (len(first["losses"]), len(first["held out"])) == (4, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    "script",
    [
        lambda name: Accelerator(cpu=True, kwargs_handlers=[InitProcessGroupKwargs(name)]),
        lambda name: TrainingArguments("output", use_cpu=True, ddp_backend=name),
    ],
    ids=["accelerate", "Trainer"],
)
def test_the_name_alone_is_refused_as_the_docs_say(script):
    for outcome in outcomes(script, 2, "aiocoll"):
        assert "backend aiocoll is not available" in outcome["error"]
