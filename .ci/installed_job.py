"""Shows that an installed aiocoll works with its declared dependencies alone."""

import asyncio
import sys
from pathlib import Path

import numpy as np

import aiocoll


async def main(backend: str) -> None:
    package = Path(aiocoll.__file__).resolve().parent
    assert package.is_relative_to(Path(sys.prefix).resolve()), package
    assert (package / "py.typed").exists()
    async with aiocoll.join(backend, backend=backend) as group:
        t = np.full(100_000, group.rank + 1.0)
        await group.allreduce(t)
        assert group.world_size == 2
        assert (t == 3).all()
        print(f"allreduce is right on {backend}")


asyncio.run(main("shm"))
asyncio.run(main("zmq"))
