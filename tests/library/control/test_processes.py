"""Deaths, freezes and forks, with real processes."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from control_helpers import Recorder, close, form, gather_ranks, join, on_reactor
from ports import assert_port_is_free, free_address

import aiocoll
from aiocoll import RendezvousError
from aiocoll._control import joining, serve_rendezvous
from aiocoll._control.transport.silence import is_measurable

pytestmark = pytest.mark.usefixtures("forked_programs")


class Rank:
    def __init__(self, *arguments):
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("control_rank.py"), *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": str(Path(aiocoll.__file__).parents[1])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
        )

    def say(self, command):
        self.process.stdin.write(f"{command}\n".encode())

    async def line(self):
        return (await asyncio.to_thread(self.process.stdout.readline)).decode().strip()


@pytest.fixture
def start():
    ranks = []

    async def start(address, rank, size, heartbeat=10, name="g"):
        ranks.append(other := Rank(address, rank, size, heartbeat, name))
        assert await other.line() == "started"
        return other

    yield start
    for rank in ranks:
        with rank.process:
            rank.process.kill()


async def trio_with(start, remote, heartbeat=10, address=None):
    """Three ranks, of which ``remote`` is in another process."""
    address = address or free_address()
    other = await start(address, remote, 3, heartbeat)
    local = (join(address, rank, 3, heartbeat=heartbeat) for rank in range(3) if rank != remote)
    channels = await asyncio.gather(*local)
    return other, channels, [Recorder(channel) for channel in channels]


@pytest.mark.parametrize("victim", [0, 2])
@on_reactor
async def test_a_killed_rank_is_lost_at_once(start, victim):
    other, channels, recorders = await trio_with(start, victim)
    other.process.kill()
    async with asyncio.timeout(1):
        for recorder in recorders:
            assert await recorder.take() == [("peers_lost", [victim])]
    await close(*channels)


@pytest.mark.parametrize("leaver", [0, 2])
@on_reactor
async def test_a_rank_that_closes_and_exits_is_not_lost(start, leaver):
    other, channels, recorders = await trio_with(start, leaver)
    other.say("close")
    for recorder in recorders:
        assert await recorder.take() == [("peer_closed", leaver)]
    assert await other.line() == ""
    assert other.process.wait() == 0
    await close(*channels)


@pytest.mark.parametrize(("victim", "on_waking"), [(0, "evicted"), (1, "evicted")])
@on_reactor
async def test_a_frozen_rank_is_given_up_and_disturbs_nobody(start, victim, on_waking):
    other, channels, recorders = await trio_with(start, victim, heartbeat=0.5)
    other.process.send_signal(signal.SIGSTOP)
    frozen = time.monotonic()
    for recorder in recorders:
        assert await recorder.take() == [("peers_lost", [victim])]
    assert 0.4 < time.monotonic() - frozen < 3
    other.process.send_signal(signal.SIGCONT)
    assert (await other.line()).startswith(on_waking)
    channels[1].send_to_hub(b"still here")
    expected = [("hub_changed", 1)] * (victim == 0) + [("from_rank", 2, b"still here")]
    assert await recorders[0].take(len(expected)) == expected
    await close(*channels)


@on_reactor
async def test_a_hub_that_wakes_while_it_is_being_given_up_evicts_nobody(start):
    other, channels, recorders = await trio_with(start, 0, heartbeat=0.5)
    other.process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(0.68)  # The spokes' links have ended, and they are calling again.
    other.process.send_signal(signal.SIGCONT)
    for recorder in recorders:
        assert await recorder.take() == [("peers_lost", [0])]
    assert (await other.line()).startswith("evicted")
    await close(*channels)


@on_reactor
async def test_close_is_bounded_with_a_frozen_peer(start):
    other, channels, _ = await trio_with(start, 2)
    other.say("nothing")
    assert await other.line() == "done"
    other.process.send_signal(signal.SIGSTOP)
    async with asyncio.timeout(3):
        await channels[0].close()
    other.process.send_signal(signal.SIGCONT)
    assert await other.line() == "peer_closed 0"
    await close(*channels)


@on_reactor
async def test_a_rank_that_holds_the_gil_is_alive(start):
    other, channels, recorders = await trio_with(start, 0, heartbeat=0.5)
    other.say("hold the GIL")
    assert await other.line() == "done"
    assert all(recorder.events.empty() for recorder in recorders)
    await close(*channels)


@on_reactor
async def test_a_forked_child_neither_harms_its_parent_nor_keeps_it_alive(start):
    address = free_address()
    other, channels, recorders = await trio_with(start, 0, address=address)
    other.say("fork")
    assert await other.line() == "child 1"
    other.say("exit")
    assert await other.line() == "done"
    channels[0].send_to_hub(b"ping")
    assert await other.line() == "from_rank 1 b'ping'"

    other.say("fork")
    assert await other.line() == "child 1"
    other.process.kill()
    async with asyncio.timeout(1):
        assert await recorders[0].take() == [("peers_lost", [0])]
    other.process.wait()
    assert_port_is_free(address)
    await close(*channels)


@on_reactor
async def test_a_killed_joiner_releases_its_claim(start):
    address = free_address()
    host = join(address, 0, 3)
    other = await start(address, 1, 3)
    await asyncio.sleep(0.2)
    other.process.kill()
    other.process.wait()
    await asyncio.sleep(0.1)
    await close(*await asyncio.gather(host, join(address, 1, 3), join(address, 2, 3)))


@pytest.mark.parametrize("template", ["{tcp}", "ipc://{dir}/s", "file://{dir}/f"])
@on_reactor
async def test_a_waiting_rank_0_takes_over_from_a_vanished_host(start, template, tmp_path):
    address = template.format(tcp=free_address(), dir=tmp_path)
    other = await start(address, 0, 2, name="other")
    partner = await join(address, 1, 2, name="other")
    waiting = [join(address, rank, 3) for rank in (0, 1)]
    await asyncio.sleep(0.05)
    other.process.kill()
    other.process.wait()
    channels = await asyncio.gather(*waiting, join(address, 2, 3))
    assert await gather_ranks(channels) == [[b"\0", b"\1", b"\2"]] * 3
    await close(partner, *channels)


def test_a_standalone_rendezvous_reports_its_port_and_frees_it_when_interrupted():
    seen = []

    @on_reactor
    async def use(address):
        await close(*await form(2, address))

    def on_ready(address):
        seen.append(address)
        use(address)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        serve_rendezvous("localhost:0", on_ready)
    assert not seen[0].endswith(":0")
    assert_port_is_free(seen[0])
    with pytest.raises(RendezvousError, match="loopback"):
        serve_rendezvous("0.0.0.0:0", on_ready)


@pytest.mark.skipif(not is_measurable(), reason="this kernel does not say when data last came")
@on_reactor
async def test_ranks_that_are_paused_together_lose_nobody_and_still_notice_a_freeze(start):
    address = free_address()
    ranks = await asyncio.gather(*(start(address, rank, 3, 1) for rank in range(3)))

    async def assert_no_news():
        for rank in ranks:
            rank.say("nothing")
            assert await rank.line() == "done"

    await assert_no_news()
    for order in (ranks, ranks[::-1]):
        order[0].process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(0.25)  # A heartbeat is now unanswered.
        for rank in order[1:]:
            rank.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(1.3)
        for rank in order[::-1]:
            rank.process.send_signal(signal.SIGCONT)
        await asyncio.sleep(0.3)
        await assert_no_news()
    ranks[2].process.send_signal(signal.SIGSTOP)
    assert [await rank.line() for rank in ranks[:2]] == ["peers_lost [2]"] * 2


@on_reactor
async def test_a_rank_that_wakes_does_not_blame_a_hub_that_is_slow_to_answer(start):
    address = free_address()
    hub, spoke = await asyncio.gather(*(start(address, rank, 2, 1.5) for rank in range(2)))
    spoke.say("nothing")
    assert await spoke.line() == "done"
    spoke.process.send_signal(signal.SIGSTOP)
    assert await hub.line() == "peers_lost [1]"
    hub.process.send_signal(signal.SIGSTOP)
    spoke.process.send_signal(signal.SIGCONT)
    await asyncio.sleep(0.5)
    hub.process.send_signal(signal.SIGCONT)
    assert await spoke.line() == "evicted"


@on_reactor
async def test_a_freeze_is_noticed_where_the_kernel_does_not_measure_silence(start, monkeypatch):
    monkeypatch.setattr(joining, "is_measurable", lambda: False)
    other, channels, recorders = await trio_with(start, 2, heartbeat=0.5)
    other.process.send_signal(signal.SIGSTOP)
    assert await recorders[0].take() == [("peers_lost", [2])]
    await close(*channels)
