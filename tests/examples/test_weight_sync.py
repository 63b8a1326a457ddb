"""The example on three hosts. Clients use Unix sockets, which reach into any network namespace.

Each answer comes with checksums of the weights, taken as each layer used them. They must be those
that the trainer took of its shards, cast, for the version that the answer names.
"""

import asyncio
import contextlib
import contextvars
import functools
import json
import os
import runpy
import secrets
import signal
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import forking
import httpx
import huggingface_hub
import numpy as np
import pytest
from hosts import Hosts

from aiocoll.testing import Ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "weight_sync.py"
MODEL = "distilbert/distilgpt2"
IMPORTS = (*forking.GPT2, "torch.distributed.fsdp", "fastapi", "uvicorn")
PATIENCE = 500


def checksum(half):
    """Of the sums of rows and of columns, which is much quicker than of every byte."""
    import torch

    words = np.atleast_2d(half.detach().bfloat16().view(torch.int64).numpy())
    return zlib.crc32(words.sum(0), zlib.crc32(words.sum(1)))


def load_example():
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # These hosts reach only each other.
    return runpy.run_path(str(EXAMPLE))


async def run_trainer():
    """The example's trainer, which publishes each version when the test says so."""
    import torch

    from aiocoll.weights import Publisher

    async def paced(publisher, state, version, publish=Publisher.publish):
        sums = {name: checksum(shard.to_local()) for name, shard in state.items()}
        Ranks.report(f"trained {version}", sums)
        await publisher.wait_subscribers(await asyncio.to_thread(Ranks.hear, f"publish {version}"))
        labels = await publish(publisher, state, version=version)
        Ranks.report(f"published {version}", labels)
        return labels

    torch.manual_seed(os.getpid())  # With other dropout, a successor's versions are new ones.
    with mock.patch.object(Publisher, "publish", paced):
        await load_example()["train"]()


def run_server(socket):
    """The example's server, which adds the checksums to each answer as a header."""
    import uvicorn

    app, used = load_example()["app"], contextvars.ContextVar("used")

    def note(prefix, module, _):
        for name, weights in module.named_parameters(prefix, recurse=False):
            used.get()[name] = list(map(checksum, weights.chunk(2)))

    @functools.cache
    def watch(model):
        for name, module in model.named_modules():
            module.register_forward_pre_hook(functools.partial(note, name))

    @app.middleware("http")
    async def add_checksums(request, answer):
        watch(app.state.server.model)
        used.set({})
        response = await answer(request)
        response.headers["checksums"] = json.dumps(used.get())
        return response

    uvicorn.run(app, uds=socket, access_log=False)


class Server:
    """A server's process, and a client that keeps asking. Only a killed server may fail it."""

    def __init__(self, job, socket, threads):
        self.job, self.socket, self.pid = job, socket, job.processes[0].pid
        self.answers, self.ending = [], threading.Event()
        self.client = threads.submit(self._keep_asking)

    def _keep_asking(self):
        transport = httpx.HTTPTransport(uds=self.socket, limits=httpx.Limits(keepalive_expiry=0))
        with httpx.Client(transport=transport, timeout=PATIENCE) as client:
            while not self.ending.wait(0.25):
                try:
                    reply = client.post("http://server/complete", json={"prompt": "A", "tokens": 1})
                except httpx.TransportError:
                    if self.answers and not self.ending.is_set():
                        raise
                    continue
                version = reply.raise_for_status().json()["version"]
                self.answers.append((version, json.loads(reply.headers["checksums"])))

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE / 4
        while not condition():
            assert not self.client.done(), (self.client.exception(), self.job.stderr(0))
            assert self.job.processes[0].poll() is None, self.job.stderr(0)
            assert time.monotonic() < deadline, self.job.stderr(0)
            time.sleep(0.02)

    def next_answer(self):
        """That of a request which begins after this call."""
        count = len(self.answers) + 2
        self.until(lambda: len(self.answers) >= count)
        return self.answers[-1]

    def bytes_received(self):
        return int(Path(f"/proc/{self.pid}/net/dev").read_text().split("eth0:")[1].split()[0])

    def end(self, number=signal.SIGKILL):
        self.ending.set()
        if number != signal.SIGKILL:
            self.client.result()
        self.job.signal(0, number)


class Cluster:
    """The trainer is on host 0. A published version is its number and each tensor's checksums."""

    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        self.hosts = stack.enter_context(Hosts(3))
        self.threads = stack.enter_context(ThreadPoolExecutor(4))
        self.env = {
            "WEIGHTS_ADDRESS": f"{self.hosts.ips[0]}:29400",
            "AIOCOLL_TOKEN": secrets.token_hex(16),
        }
        self.servers, self.published = [], []

    def start_trainer(self):
        torchrun = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        self.version = 0
        self.trainer = self._start(
            run_trainer, [0, 0], env=lambda rank: self.env | torchrun | {"RANK": str(rank)}
        )

    def start_server(self, host):
        socket = str(self.folder / f"{len(self.servers)}.sock")
        job = self._start(run_server, [host], socket, env=self.env)
        self.servers.append(server := Server(job, socket, self.threads))
        self.stack.callback(server.end)
        return server

    def _start(self, *args, env):
        return self.stack.enter_context(self.hosts.ranks(*args, env=env, timeout=PATIENCE))

    def publish(self):
        """Start the next version on its way, once two servers are connected."""
        self.version += 1
        halves = self.trainer.expect(f"trained {self.version}")
        sums = {name: [half[name] for half in halves] for name in halves[0]}
        self.published.append((self.version, sums))
        self.trainer.tell(f"publish {self.version}", 2)

    def expect_on(self, *servers):
        for labels in self.trainer.expect(f"published {self.version}"):
            assert {label.rpartition(":")[2] for label in labels} == {str(s.pid) for s in servers}
        for server in servers:
            server.until(lambda server=server: self.published[-1] in server.answers[-1:])

    @contextlib.contextmanager
    def in_mid_update(self, *servers):
        """In the block each server has some of the next version, and the rest is slow to come."""
        self.hosts.cap("120mbit")  # At which an update takes 11 s.
        before = {server: server.bytes_received() for server in servers}
        self.publish()
        for server, count in before.items():
            server.until(lambda s=server, count=count: s.bytes_received() > count + 2**22)
        self.hosts.cap("30mbit")
        yield
        self.hosts.cap("20gbit")


@pytest.fixture
def cluster(tmp_path_factory):
    try:
        files = ["*config.json", "model.safetensors", "tokenizer.json", "vocab.json", "merges.txt"]
        huggingface_hub.snapshot_download(MODEL, allow_patterns=files, ignore_patterns="*/*")
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"{MODEL} cannot be fetched: {error}")
    with forking.forked_ranks(*IMPORTS, torch=True), contextlib.ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("http"))


@pytest.mark.timeout(PATIENCE + 60)
def test_servers_and_the_trainer_are_killed_frozen_and_restarted_in_mid_update(cluster):
    # The first to connect passes each update on to the second.
    first = cluster.start_server(1)
    cluster.start_trainer()
    pretrained = first.next_answer()
    cluster.trainer.expect("trained 1")
    second = cluster.start_server(2)
    cluster.publish()
    cluster.expect_on(first, second)

    with cluster.in_mid_update(first, second):
        assert first.next_answer() == second.answers[-1] == cluster.published[-2]
        first.end()
    cluster.expect_on(second)
    first = cluster.start_server(1)

    with cluster.in_mid_update(first, second):
        second.job.stop(0)
    cluster.expect_on(first)
    second.job.resume(0)
    assert second.next_answer() == cluster.published[-2]

    with cluster.in_mid_update(first, second):
        for rank in range(2):
            cluster.trainer.stop(rank)
    assert first.next_answer() == cluster.published[-2]
    assert second.next_answer() == cluster.published[-3]
    for rank in range(2):
        cluster.trainer.resume(rank)
    cluster.expect_on(first, second)

    with cluster.in_mid_update(first, second):
        cluster.trainer.close()
    cluster.start_trainer()
    assert first.next_answer() == second.next_answer() == cluster.published[-2]
    cluster.publish()
    cluster.expect_on(first, second)

    for server in first, second:
        server.end(signal.SIGTERM)
    for server in first, second:
        server.job.wait()
        log = server.job.stderr(0)
        assert "Application shutdown complete" in log and "Traceback" not in log, log

    whole = [pretrained, *cluster.published]
    assert all(answer in whole for server in cluster.servers for answer in server.answers)
    # A mixture would show: any two versions differ in every matrix of the blocks.
    for name in filter(lambda name: ".c_" in name and "weight" in name, pretrained[1]):
        assert len({tuple(sums[name]) for _, sums in whole}) == len(whole), name
