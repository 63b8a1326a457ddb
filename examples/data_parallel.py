"""Data-parallel training in PyTorch, on scikit-learn's handwritten digits.

    aiocoll run -n 2 examples/data_parallel.py

Each rank takes its share of every batch, and DistributedOptimizer averages the gradients while the
backward pass goes on. In a coroutine, write `await asyncio.to_thread(loss.backward)` and
`await optimizer.step_async()`, since both wait for the other ranks.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import aiocoll
from aiocoll.torch import DistributedOptimizer, broadcast_parameters

BATCH_SIZE = 64
TEST_IMAGES = 360


def main(epochs: int) -> None:
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    shuffler = torch.Generator().manual_seed(0)  # Every rank draws the same batches.
    order = torch.randperm(len(labels), generator=shuffler)
    test, train = order[:TEST_IMAGES], order[TEST_IMAGES:]

    with aiocoll.join() as group:
        torch.manual_seed(group.rank)
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        broadcast_parameters(model.state_dict()).wait()
        optimizer = DistributedOptimizer(
            torch.optim.Adam(model.parameters(), lr=0.01), named_parameters=model.named_parameters()
        )

        for _ in range(epochs):
            for batch in train[torch.randperm(len(train), generator=shuffler)].split(BATCH_SIZE):
                share = batch[group.rank :: group.world_size]
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(
                    model(images[share]), labels[share], reduction="sum"
                )
                # Weighted so that the ranks' average is right even when the shares are uneven.
                (loss * group.world_size / len(batch)).backward()
                optimizer.step()

        with torch.no_grad():
            scores = model(images[test])
        loss = nn.functional.cross_entropy(scores, labels[test])
        accuracy = (scores.argmax(dim=1) == labels[test]).float().mean()
        print(f"rank {group.rank}: test loss {loss:.6f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a digit classifier on every rank.")
    parser.add_argument("--epochs", type=int, default=15)
    main(parser.parse_args().epochs)
