"""Runs the code blocks of docs/ray.md in the cluster's namespace: ``ray_manual.py ADDRESS``."""

import os
import sys
from pathlib import Path

import ray

import aiocoll

sys.path.append(str(Path(__file__).parents[1] / "docs"))
from snippets import Page


@ray.remote
class Actor:
    def rank(self):
        return aiocoll.get_group("weights").rank


os.environ["RAY_ADDRESS"] = sys.argv[1]
page = Page("docs/ray.md")
printed = page.block("RayExecutor").run().printed
assert printed == f"{[['hello 0', 'hello 1']] * 2}\n", printed

trainer, sampler = Actor.remote(), Actor.remote()
page.block("join_actors").run(trainer=trainer, sampler=sampler)
assert ray.get([trainer.rank.remote(), sampler.rank.remote()]) == [1, 0]
