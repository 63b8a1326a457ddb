"""The example under uvicorn. Clients use Unix sockets, which reach into any network namespace."""

import asyncio
import json
import os
import re
import resource
import runpy
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hosts import Hosts
from prometheus_client.parser import text_string_to_metric_families

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded_service.py"
REQUESTS, PATIENCE = 3000, 200
ENDLESS = {"x": [1, 2, 3, 4], "steps": 10**12, "timeout": 60}

pytestmark = pytest.mark.timeout(PATIENCE + 30)


@pytest.fixture(scope="module")
def unsharded():
    model = runpy.run_path(str(EXAMPLE))

    def compute(query):
        state = np.zeros(4)
        for _ in range(query["steps"]):
            share = np.maximum(model["UP"] @ (query["x"] + state), 0) @ model["DOWN"]
            state += np.tanh(share - state) / 8
        return pytest.approx(state.tolist(), rel=0, abs=1e-12)

    return compute


def queries(count, steps):
    inputs = np.random.default_rng(count).normal(0, 3, (count, 4)).tolist()
    return [{"x": x, "steps": steps + at % 3, "timeout": 60} for at, x in enumerate(inputs)]


async def until(condition):
    while not await condition():
        await asyncio.sleep(0.05)


class Server:
    """One uvicorn, and a light HTTP client for it: httpx is slow with thousands of connections."""

    def __init__(self, start, path, variables, *options):
        self.socket, self.log = f"{path}.sock", path
        command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLE.parent, *options]
        command += ["sharded_service:app", "--uds", self.socket, "--no-access-log"]
        with open(path, "w") as log:
            self.process = start(command, env=os.environ | variables, stdout=log, stderr=log)

    async def connect(self):
        return await asyncio.open_unix_connection(self.socket)

    async def ask(self, path, query=None, *, connection=None, hang_up_after=None):
        """The status and the body, or None if it hangs up."""
        reader, writer = connection or await self.connect()
        method, body = ("GET", "") if query is None else ("POST", json.dumps(query))
        head = f"Host: test\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        writer.write(
            f"{method} {path} HTTP/1.1\r\n{head}\r\nConnection: close\r\n\r\n{body}".encode()
        )
        try:
            if hang_up_after is not None:
                return await asyncio.sleep(hang_up_after)
            head, _, body = (await reader.read()).decode().partition("\r\n\r\n")
            return int(head.split()[1]), body
        finally:
            writer.close()

    async def answers(self, asked):
        replies = await asyncio.gather(*(self.ask("/predict", query) for query in asked))
        assert {status for status, _ in replies} == {200}, replies
        return [json.loads(body)["y"] for _, body in replies]

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.ask("/metrics"))[1])
        samples = (sample for family in families for sample in family.samples)
        found = (each for each in samples if labels.items() <= each.labels.items())
        return sum(each.value for each in found if each.name == f"aiocoll_{name}")

    async def allreduces(self):
        return await self.metric("operations_total", operation="allreduce")

    async def is_healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(FileNotFoundError, ConnectionError):
            return (await self.ask("/healthz"))[0] == 200

    async def is_idle(self):
        before = await self.allreduces()
        await asyncio.sleep(0.1)
        return await self.allreduces() == before

    async def begin(self, asked):
        """Tasks for requests that have reached this server, and of which some are running."""
        before, connections = await self.allreduces(), [await self.connect() for _ in asked]
        calls = [
            self.ask("/predict", q, connection=c) for q, c in zip(asked, connections, strict=True)
        ]
        tasks = list(map(asyncio.ensure_future, calls))
        while await self.allreduces() == before:
            await asyncio.sleep(0.01)
        return tasks

    async def assert_stops_cleanly(self, processes=1):
        await asyncio.to_thread(self.process.wait, PATIENCE)
        log = self.log.read_text()
        assert log.count("Application shutdown complete") == processes, log
        assert all(line.startswith("INFO") for line in log.splitlines()), log


async def crowd(servers, unsharded):
    """A tenth of the clients run out of time, a tenth hang up, and the others get answers."""
    asked, calls = queries(REQUESTS, 1), []
    for at, query in enumerate(asked):
        server = servers[at // 10 % 2]
        options = {"connection": await server.connect()}  # All are open before any is used.
        if at % 10 == 0:
            query = ENDLESS | {"timeout": 0.2}
        elif at % 10 == 1:
            query, options["hang_up_after"] = ENDLESS, 0.2 + at / REQUESTS
        calls.append(server.ask("/predict", query, **options))
    for at, reply in enumerate(await asyncio.gather(*calls)):
        if at % 10 == 0:
            assert reply[0] == 504 and "timed out" in reply[1], reply
        elif at % 10 > 1:
            assert reply[0] == 200 and json.loads(reply[1])["y"] == unsharded(asked[at]), reply


def run(scenario):
    async def main():
        async with asyncio.timeout(PATIENCE):
            await scenario()

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], REQUESTS + 1000), limits[1]))
    try:
        asyncio.run(main())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_across_hosts_through_a_crowd_a_death_and_a_stop(unsharded, tmp_path_factory):
    def start(host, name, **more):
        variables = {"AIOCOLL_ADDRESS": f"{hosts.ips[0]}:29500", "AIOCOLL_TOKEN": token, **more}
        # Another backend would only take longer to load: these calls are too small to reach it.
        variables["AIOCOLL_BACKEND"] = "zmq"
        return Server(lambda argv, **kw: hosts.start(host, *argv, **kw), folder / name, variables)

    async def scenario():
        servers = first, second = start(0, "first"), start(1, "second")
        for server in servers:
            await until(server.is_healthy)
        assert (await first.ask("/predict", {"x": [1]}))[0] == 422
        await crowd(servers, unsharded)
        async with asyncio.timeout(30):  # Well before the deadlines of those that hung up.
            for server in servers:
                await until(server.is_idle)

        running = await first.begin([ENDLESS] * 5)
        second.process.kill()
        assert [status for status, _ in await asyncio.gather(*running)] == [503] * 5
        assert (await first.ask("/predict", {"x": [1, 2, 3, 4]}))[0] == 503
        assert not await first.is_healthy() and await first.metric("lost_ranks") == 1

        servers = first, start(1, "spare", SPARE="1")
        asked = queries(20, 5)
        for server in servers:
            await until(server.is_healthy)
            assert await server.answers(asked) == list(map(unsharded, asked))
        assert await first.metric("lost_ranks") == 0

        # The spare has no request of its own, and must stay for those of the first.
        asked = queries(3, 2000)
        running = await first.begin(asked)
        for server in servers:
            server.process.terminate()
        assert not any(task.done() for task in running)
        replies = [json.loads(body) for _, body in await asyncio.gather(*running)]
        assert replies == [{"y": unsharded(query)} for query in asked]
        for server in servers:
            await server.assert_stops_cleanly()

    folder, token = tmp_path_factory.mktemp("http"), secrets.token_hex(16)
    with Hosts(2) as hosts:
        run(scenario)


def test_the_workers_of_one_uvicorn_are_the_shards_and_one_restarts(unsharded, tmp_path_factory):
    async def is_serving():
        with suppress(ConnectionError):
            return await server.is_healthy() and (await server.ask("/predict", asked[0]))[0] == 200

    async def workers():
        """Each rank's process id, from its own metrics, once it gives right answers."""
        await until(is_serving)
        assert await server.answers(asked) == list(map(unsharded, asked))
        found = {}
        while len(found) < 2:
            for _, text in await asyncio.gather(*(server.ask("/metrics") for _ in range(8))):
                line = re.search(r"^aiocoll_rank_info\{.*", text, re.MULTILINE)[0]
                rank = int(re.search(r'rank="(\d)"', line)[1])
                found[rank] = int(re.search(r'label="[^"]*?(\d+)"', line)[1])
        return found

    async def scenario():
        before = await workers()
        assert all(os.getpgid(pid) == server.process.pid for pid in before.values())
        os.kill(before[0], signal.SIGKILL)  # It also hosts the rendezvous. uvicorn restarts it.
        while server.log.read_text().count("Application startup complete") < 3:
            await asyncio.sleep(0.05)
        after = await workers()
        assert after[0] not in before.values() and after[1] == before[1]
        server.process.terminate()
        await server.assert_stops_cleanly(2)

    def start(command, **options):
        return subprocess.Popen(command, start_new_session=True, **options)

    folder, asked = tmp_path_factory.mktemp("http"), queries(100, 3)
    variables = {"AIOCOLL_ADDRESS": f"ipc://{folder}/rendezvous"}
    server = Server(start, folder / "workers", variables, "--workers", "2")
    try:
        run(scenario)
    finally:
        if server.process.poll() is None:
            os.killpg(server.process.pid, signal.SIGKILL)
            server.process.wait()
