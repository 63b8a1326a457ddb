"""The actor that is one rank of an executor."""

import asyncio
import inspect
import os
from typing import Any

import ray

import aiocoll


class Worker:
    """A plain actor, so that calls run one at a time and in the same order on every rank."""

    def __init__(self, name: str, rank: int, local_rank: int, world_size: int) -> None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(world_size))
        self._name = name
        self._rank = rank
        # One loop for all calls: what a function leaves behind may be tied to it.
        self._runner = asyncio.Runner()

    def __repr__(self) -> str:
        return f"rank {self._rank}"

    def run(self, boxed_call: list[Any]) -> Any:
        """Ray leaves a ref in a list alone, so a failure to load it aborts the group too."""
        if not aiocoll.is_initialized(self._name):
            raise aiocoll.GroupClosedError(
                f"an earlier function failed on rank {self._rank}, or closed group"
                f" {self._name!r}. Shut the executor down and start it again"
            )
        group = aiocoll.get_group(self._name)
        try:
            fn, args, kwargs = ray.get(boxed_call[0])
            result = fn(*args, **kwargs)
            if inspect.isawaitable(result):  # wait_for makes a coroutine of any awaitable.
                return self._runner.run(asyncio.wait_for(result, None))
            return result
        except BaseException as error:
            group.abort()  # The other ranks may be waiting for this one.
            error.add_note(f"Raised on rank {self._rank} of group {self._name!r}.")
            raise
