"""What the tables on weights share: a transformer's state, its parties, and two ways to send it.

Ranks 0 and 1 train, in float32, with every tensor split on its first dimension as under FSDP2. Each
later pair of ranks is a replica, in bfloat16, that splits its matrices as tensor parallelism does.
"""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping

from benchmarks.harness import Bench, median_ms, median_ratio
from benchmarks.report import Row, Target
from benchmarks.rows.loop_lag import TARGET, lateness_during

PAIR = 2
LAYERS = 25
# The width of a layer, and the number of words. They give 500 MB, 5 GB and 5 MB.
SIZE, TEN_TIMES, QUICK_SIZE = (576, 44_000), (1824, 138_000), (64, 1000)
PORT = 29600
SPEED = "vs the usual method"

Send = Callable[[], Awaitable[Mapping]]
"""Sends the present version. On a replica it gives this rank's part of each tensor."""


def tensors(width: int, words: int) -> Iterator[tuple[str, tuple[int, ...], int | None]]:
    """Each name and shape, and the dimension on which a replica splits it."""
    yield "words", (words, width), 0
    for layer in range(LAYERS):
        for name, rows, columns, dim in (
            ("qkv", 3, 1, 0),
            ("mix", 1, 1, 1),
            ("up", 4, 1, 0),
            ("down", 1, 4, 1),
        ):
            yield f"{layer}.{name}.weight", (rows * width, columns * width), dim
            yield f"{layer}.{name}.bias", (rows * width,), 0 if dim == 0 else None
        for name in "norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias":
            yield f"{layer}.{name}", (width,), None


class Party:
    """This rank's place among the trainers or in a replica, and its part of the state."""

    def __init__(self, bench: Bench, size: tuple[int, int] = SIZE) -> None:
        import torch

        self.bench, self.version = bench, 0
        self.number, self.half = divmod(bench.group.rank, PAIR)
        self.trains = self.number == 0
        self.shapes, self.parts = {}, {}
        for name, shape, dim in tensors(*QUICK_SIZE if bench.quick else size):
            part = [slice(0, length) for length in shape]
            if (dim := 0 if self.trains else dim) is not None:
                length = shape[dim] // PAIR
                part[dim] = slice(self.half * length, (self.half + 1) * length)
            self.shapes[name], self.parts[name] = shape, tuple(part)
        self.replica_bytes = 2 * sum(map(math.prod, self.shapes.values()))
        dtype = torch.float32 if self.trains else torch.bfloat16
        self.arrays = {
            name: torch.empty([each.stop - each.start for each in part], dtype=dtype)
            for name, part in self.parts.items()
        }
        self.trainers = bench.gloo.new_group(range(PAIR))
        self.state = self._as_dtensors() if self.trains else self._as_shards()

    def _as_dtensors(self) -> dict:
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard

        mesh = DeviceMesh.from_group(self.trainers, "cpu")
        return {name: DTensor.from_local(t, mesh, [Shard(0)]) for name, t in self.arrays.items()}

    def _as_shards(self) -> dict:
        from aiocoll.weights import Shard

        return {
            name: Shard(t, self.shapes[name], tuple(each.start for each in self.parts[name]))
            for name, t in self.arrays.items()
        }

    def _values(self, name: str, out=None):
        """Products of a random number for each row and each column, so a part needs no whole."""
        import torch

        random = torch.Generator().manual_seed(self.version * 1000 + list(self.shapes).index(name))
        rows, *columns = (
            torch.randn(length, generator=random)[part]
            for length, part in zip(self.shapes[name], self.parts[name], strict=True)
        )
        return torch.outer(rows, *columns, out=out) if columns else torch.mul(rows, 1, out=out)

    async def next_version(self) -> None:
        self.version += 1
        if self.trains:
            for name, t in self.arrays.items():
                self._values(name, out=t)
        await self.bench.group.barrier()

    def check(self, received: Mapping) -> None:
        for name in self.shapes if received else ():
            if not received[name].equal(self._values(name).bfloat16()):
                raise AssertionError(f"{name} is wrong in version {self.version}")

    def usual_method(self) -> Send:
        """Every replica's rank receives into whole tensors that it keeps, and copies nothing."""
        import torch

        dist = self.bench.gloo
        receivers = dist.new_group([0, *range(PAIR, self.bench.group.world_size)])
        shapes = {} if self.trains else self.shapes
        wholes = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}

        async def send() -> Mapping:
            for name, shard in self.state.items():
                whole = shard.full_tensor() if self.trains else wholes[name]
                if self.bench.group.rank != 1:
                    dist.broadcast(whole.bfloat16(), 0, receivers)
            return {name: whole[self.parts[name]] for name, whole in wholes.items()}

        return send

    @contextlib.asynccontextmanager
    async def publishing(self, replicas: int) -> AsyncIterator[Send]:
        """A publisher, and the first ``replicas`` replicas as its subscribers."""
        from aiocoll.weights import Publisher, Subscriber

        address, name = self.bench.address, f"to-{replicas}"
        if address.startswith("ipc:"):
            address += name
        else:
            address = f"{address.rpartition(':')[0]}:{PORT + replicas}"

        async def publish() -> Mapping:
            labels = await publisher.publish(self.state, version=self.version)
            assert len(labels) == replicas * PAIR, labels
            return {}

        async def receive() -> Mapping:
            update = await anext(updates)
            assert update.version == self.version
            return {name: shard.array for name, shard in update.state.items()}

        async def stay_out() -> Mapping:
            return {}

        async with self.bench.group.split(f"{name}-{self.number}") as pair:
            if self.trains:
                async with Publisher(name, address=address, group=pair) as publisher:
                    await publisher.wait_subscribers(replicas)
                    yield publish
            elif self.number <= replicas:
                async with Subscriber(
                    name, address=address, group=pair, like=self.state
                ) as updates:
                    yield receive
            else:
                yield stay_out

    async def timed(self, send: Send) -> float:
        """From the first rank's start to the last one's end. All read the same clock."""
        await self.next_version()
        start = time.monotonic()
        received = await send()
        end = time.monotonic()
        seconds = await self.bench.worst(end) + await self.bench.worst(-start)
        self.check(received)
        return seconds

    async def interleave(
        self, contenders: Mapping[str, Send], rounds: int
    ) -> dict[str, list[float]]:
        """Each one's seconds, round by round, after a round that is not counted."""
        times, order = {name: [] for name in contenders}, list(contenders)
        for _ in range(2 if self.bench.quick else 1 + rounds):
            for name in order:
                times[name].append(await self.timed(contenders[name]))
            order.reverse()
        return {name: each[1:] for name, each in times.items()}

    async def lateness(self, send: Send) -> Row:
        """That of a 1 ms timer during an update, on the worst of the replicas' ranks."""
        async with self.bench.group.split(int(self.trains)) as side:
            updates = []
            for _ in range(1 if self.bench.quick else 5):
                await self.next_version()
                updates.append(
                    await lateness_during(dataclasses.replace(self.bench, group=side), send())
                )
        figures = {name: statistics.median(each[name] for each in updates) for name in updates[0]}
        figures = await self.bench.group.broadcast_object(figures, root=PAIR)
        return Row("a server's 1 ms timer, late by", figures, TARGET)


def against_the_usual_method(times: Mapping[str, list[float]], at_least: float) -> Row:
    figures = {f"{name} (ms)": median_ms(each) for name, each in times.items()}
    figures[SPEED] = median_ratio(times["usual"], times["aiocoll"])
    return Row("two replicas", figures, Target(SPEED, at_least=at_least))
