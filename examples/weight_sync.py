"""A trainer publishes distilgpt2's weights to web servers. Any of them may die and be restarted.

    pip install torch transformers fastapi uvicorn
    torchrun --nproc-per-node 2 examples/weight_sync.py
    uvicorn --app-dir examples weight_sync:app --port 8000    # any number, each on its own port
    curl localhost:8000/complete --json '{"prompt": "Beautiful is"}'

The trainer holds float32 shards under FSDP2, and each server the whole model in bfloat16. Across
hosts, give all of them an AIOCOLL_TOKEN, and in WEIGHTS_ADDRESS a port on rank 0's host.
"""

import asyncio
import contextlib
import itertools
import os
import threading

import torch
import torch.distributed as dist
from fastapi import FastAPI
from pydantic import BaseModel, Field
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import aiocoll
import aiocoll.torch
from aiocoll.weights import Publisher, Subscriber, Update

MODEL = "distilbert/distilgpt2"
ADDRESS = os.environ.get("WEIGHTS_ADDRESS", "localhost:29400")
TEXTS = ["Beautiful is better than ugly.", "Explicit is better than implicit."]


async def train() -> None:
    dist.init_process_group("aiocoll")
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    for module in *model.transformer.h, model:
        fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    text = TEXTS[dist.get_rank() % len(TEXTS)]
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(text, return_tensors="pt")

    async with (
        aiocoll.join() as trainers,
        Publisher("policy", address=ADDRESS, group=trainers) as publisher,
    ):
        for step in itertools.count(1):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            servers = await publisher.publish(model.state_dict(), version=step)
            if trainers.rank == 0:
                print(f"version {step} is on {len(servers)} servers", flush=True)


class Server:
    """The model that answers requests. Its version is None until the first update."""

    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        self.version: int | None = None
        self.lock = threading.Lock()  # An update is loaded between requests, never during one.

    def complete(self, prompt: str, tokens: int) -> dict:
        given = self.tokenizer(prompt, return_tensors="pt")
        with self.lock:
            [output] = self.model.generate(**given, max_new_tokens=tokens, do_sample=False)
            return {"text": self.tokenizer.decode(output), "version": self.version}

    def load(self, update: Update) -> None:
        with self.lock:
            self.model.load_state_dict(update.state)
            self.version = update.version

    async def follow_trainer(self) -> None:
        async with Subscriber("policy", address=ADDRESS, like=self.model.state_dict()) as updates:
            async for update in updates:
                await asyncio.to_thread(self.load, update)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI):
    app.state.server = Server()
    async with asyncio.TaskGroup() as tasks:
        following = tasks.create_task(app.state.server.follow_trainer())
        yield
        following.cancel()


app = FastAPI(lifespan=lifespan)


class Query(BaseModel):
    prompt: str = Field(min_length=1, max_length=200)
    tokens: int = Field(8, ge=1, le=100)


@app.post("/complete")
def complete(query: Query) -> dict:
    return app.state.server.complete(query.prompt, query.tokens)


if __name__ == "__main__":
    asyncio.run(train())
