"""A scatter and gather over Ray's async actors, driven by a process of its own.

Ray listens on every interface and probes outside addresses, so that process has a network
namespace with only loopback. It is process 1 there, so the kernel ends all of Ray with it.
"""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import numpy as np

ELEMENTS = 16
_IN_NAMESPACE = 'ip link set lo up && exec "$0" -m benchmarks.ray_peer "$1"'


async def make_calls(call: Callable[[np.ndarray], Awaitable], tasks: int, each: int) -> None:
    """Both contenders' load. Rank or shard ``r`` of two multiplies by ``r + 1``."""

    async def client(first: int) -> None:
        for number in range(first, first + each):
            if (await call(np.full(ELEMENTS, number, np.float32)))[-1] != 3 * number:
                raise AssertionError("a call gave a wrong result")

    await (client(0) if tasks == 1 else asyncio.gather(*map(client, range(tasks))))


@asynccontextmanager
async def started() -> AsyncIterator[Callable[[int, int, int], Awaitable[None]]]:
    """Gives what runs `make_calls` there, with one or both of the shards in actors."""
    # A short path, for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
        env = {k: v for k, v in os.environ.items() if not re.match(r"(?i)ray_|.*_proxy$", k)}
        env |= {"PATH": f"{env['PATH']}:/usr/sbin:/sbin", "HOME": folder, "TMPDIR": folder}
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        env |= {"RAY_AUTH_MODE": "disabled"}
        driver = await asyncio.create_subprocess_exec(
            *("unshare", *(["-r"] if os.geteuid() else []), "-np", "--kill-child", "--mount-proc"),
            *("sh", "-c", _IN_NAMESPACE, sys.executable, folder),
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

        async def run(actors: int, tasks: int, each: int) -> None:
            driver.stdin.write(b"%d %d %d\n" % (actors, tasks, each))
            if await driver.stdout.readline() != b"done\n":
                raise RuntimeError("Ray's driver has failed")

        try:
            await run(2, 1, 20)
            yield run
        finally:
            driver.stdin.close()
            await driver.wait()


async def drive(folder: str) -> None:
    import ray

    @ray.remote(num_cpus=0)
    class Shard:
        async def predict(self, x: np.ndarray, factor: int) -> np.ndarray:
            return x * factor

    async def both_remote(x: np.ndarray) -> np.ndarray:
        parts = first.predict.remote(x, 1), second.predict.remote(x, 2)
        return await parts[0] + await parts[1]

    async def one_remote(x: np.ndarray) -> np.ndarray:
        part = second.predict.remote(x, 2)
        return x * 1 + await part

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    options = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 100_000_000}
    ray.init(**options, include_dashboard=False, log_to_driver=False, _temp_dir=folder)
    first, second = Shard.remote(), Shard.remote()
    for line in sys.stdin:
        actors, tasks, each = map(int, line.split())
        await make_calls(both_remote if actors == 2 else one_remote, tasks, each)
        print("done", file=answers, flush=True)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(drive(sys.argv[1]))
