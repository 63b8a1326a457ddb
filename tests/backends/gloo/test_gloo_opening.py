"""What Gloo's ranks tell each other, whom they let in, and which torch they take."""

import os
import queue
import socket
import struct
import sys
import threading
import time
import tomllib
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path

import numpy as np
import pytest
from components import require
from engines import opening
from msgspec import msgpack
from packaging.requirements import Requirement
from waiting import results

import aiocoll
from aiocoll.backend import DONE, Buffer, Call, socket_ends
from aiocoll.testing import local_groups

require("gloo")

from aiocoll_gloo import GlooBackend, _connecting, _waking  # noqa: E402
from aiocoll_gloo._addresses import Address, parse  # noqa: E402


@contextmanager
def opened(size, on_round=lambda rounds: None):
    """Yield each rank's backend, and each round's parts. All ranks wait for ``on_round``."""
    openings, rounds = opening(GlooBackend, size, on_round)
    with ExitStack() as stack:
        errors = [error for each in openings if (error := each.exception())]
        for each in openings:
            if not each.exception():
                stack.callback(each.result().close)
        if errors:
            raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
        yield [each.result() for each in openings], rounds


def assert_all_pairs_carry_data(backends):
    outcomes, found = queue.SimpleQueue(), np.zeros((len(backends),) * 2, "u1")
    pairs = [(a, b) for a in range(len(backends)) for b in range(len(backends)) if a != b]
    for a, b in pairs:
        data, room = Buffer(np.full(1, a + 1, "u1"), "uint8"), Buffer(found[a, b : b + 1], "uint8")
        backends[a].start(Call("send", [data], peer=b, finish=outcomes.put))
        backends[b].start(Call("recv", (), [room], peer=a, finish=outcomes.put))
    assert all(outcomes.get(timeout=60) is DONE for _ in pairs * 2)
    assert all(found[a, b] == a + 1 for a, b in pairs)


def ports_of(parts):
    return [int.from_bytes(msgpack.decode(part, type=Address).sockaddr[2:4]) for part in parts]


def test_what_a_rank_sends_does_not_grow_with_the_group():
    sizes = set()
    for size in 2, 9:
        with opened(size) as (backends, rounds):
            assert_all_pairs_carry_data(backends)
            sizes |= {sum(map(len, parts)) for parts in zip(*rounds, strict=True)}
    assert len(sizes) == 1
    assert sizes.pop() < 160 + len(socket.gethostname())


def sockets_at(ports):
    """The states of this process's sockets on those local ports."""
    states = []
    for fd in map(int, os.listdir("/dev/fd")):
        local, remote = socket_ends(fd)
        if local and local[1] in ports:
            states.append("connected" if remote else "listening")
    return states


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has socket filters")
def test_no_stranger_is_accepted_and_then_nothing_listens():
    """Strangers are silent, or guess a sequence number, or send nonsense."""
    greetings = [b""] * 40 + [struct.pack("q", guess) for guess in range(8)]
    greetings += [b"\0", b"GET / HTTP/1.0\r\n\r\n", bytes(999)]

    def intrude(rounds):
        for port in ports_of(rounds[0]) if len(rounds) == 1 else ():
            for greeting in greetings:
                stranger = strangers.enter_context(socket.create_connection(("127.0.0.1", port)))
                stranger.sendall(greeting)

    with ExitStack() as strangers, opened(3, intrude) as (backends, rounds):
        assert_all_pairs_carry_data(backends)
        # A listener accepts in order, so it would have taken the strangers before the ranks.
        assert sockets_at(ports_of(rounds[0])) == ["connected"] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="the uv transport keeps its listener")
def test_a_failed_opening_leaves_no_listener():
    def fail(rounds):
        ports.extend(ports_of(rounds[0]))
        assert sockets_at(ports) == ["listening"] * 2
        raise TimeoutError

    ports = []
    with pytest.raises(TimeoutError) as caught, opened(2, fail):
        pass
    assert sockets_at(ports) == [], caught


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_no_rank_goes_on_waiting_for_one_that_failed_to_connect(monkeypatch, address):
    """Of two ranks, the one with the greater port connects, and the other waits for it."""
    try:
        socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0]).close()
    except OSError:
        pytest.skip(f"this host lacks {address}")
    connect_to, device = _connecting._connect_to, _connecting._device

    def fail_to_connect(addresses, mine, options, context):
        ports.append(int.from_bytes(mine.sockaddr[2:4]))
        if mine == max(addresses, key=lambda each: struct.unpack_from("H", each.sockaddr, 2)):
            raise RuntimeError("this rank fails")
        return connect_to(addresses, mine, options, context)

    def is_waiting():
        kept = sum(map(len, spare.values()))  # The uv transport's devices are used again.
        return kept < 2 if kept else sockets_at(ports)

    ports, spare = [], {}
    monkeypatch.setattr(_connecting, "_spare", spare)
    monkeypatch.setattr(_connecting, "_device", lambda *_: device("", address))
    monkeypatch.setattr(_connecting, "_connect_to", fail_to_connect)
    with pytest.raises(aiocoll.BackendError, match="this rank fails"):
        local_groups(2, backend="gloo").wait()
    deadline = time.monotonic() + 60
    while is_waiting():
        assert time.monotonic() < deadline, "Gloo is still waiting"
        time.sleep(0.05)


def test_ranks_may_stand_for_sequence_numbers(monkeypatch):
    monkeypatch.setenv("GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER", "1")
    with opened(3) as (backends, _):
        assert_all_pairs_carry_data(backends)


def test_ranks_with_different_transports_are_refused():
    def swap(rounds):
        rounds[0][1] = msgpack.encode(Address("another", b"", bytes(128), 0))

    with pytest.raises(RuntimeError, match="here, but another on rank 1"), opened(2, swap):
        pass


@pytest.mark.parametrize("change", [lambda r: b"", lambda r: r + b"\0", lambda r: r[:-8]])
def test_an_unknown_record_is_refused(monkeypatch, change):
    monkeypatch.setattr(_connecting, "parse", lambda record: parse(change(record)))
    with pytest.raises(aiocoll.BackendError, match="cannot read Gloo's address in torch 2"):
        local_groups(2, backend="gloo").wait()


def test_the_uv_transport_finds_all_that_it_reads():
    """It reads the lower ranks' hosts, numbers its pairs, and only then reads the addresses."""
    size = 5

    def pair_address(rank, number):
        return struct.pack("128si", b"rank %d" % rank, number)

    # Each device has spent number 0 on telling its address. The padding holds anything.
    addresses = [parse(pair_address(rank, 0) + b"junk") for rank in range(size)]
    for reader in range(size):
        store = {}
        for rank, address in enumerate(addresses):
            store |= address.entries(rank, reader, size)
        assert all(f"0/rank_{rank}" in store for rank in range(reader))
        for rank in set(range(size)) - {reader}:
            index = [peer for peer in range(size) if peer != rank].index(reader)
            record = store[f"0/{rank}"]
            assert len(record) == 136 * (size - 1)
            assert record[136 * index :][:132] == pair_address(rank, 1 + index)


@pytest.mark.parametrize(
    "version", ["1.13.1", "2.8.0", "2.9.0", "2.10.0a0+git1", "2.14.9+cpu", "2.15.0", "3.9.0", None]
)
def test_it_is_available_for_the_torch_that_the_extra_declares(monkeypatch, tmp_path, version):
    if version:
        (tmp_path / "version.py").write_text(f"import typing\n__version__ = {version!r}\n")
    spec = ModuleSpec("torch", None, origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: spec)
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (declared,) = map(Requirement, project["optional-dependencies"]["gloo"])
    if version and declared.specifier.contains(version, prereleases=True):
        assert GlooBackend.unavailable() is None
    else:
        assert f"torch 2.9 to 2.14, not torch {version or 'of an'}" in GlooBackend.unavailable()


def kinds_of_an_allreduce(monkeypatch):
    kinds, start = set(), GlooBackend.start

    def spy(engine, call):
        kinds.add(call.kind)
        start(engine, call)

    monkeypatch.setattr(GlooBackend, "start", spy)
    with local_groups(3, backend="gloo") as groups:
        assert (np.array(results(g.allreduce(np.ones(2**17)) for g in groups)) == 3).all()
    return kinds


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="wakes through /proc")
def test_gloo_gets_no_collective_that_one_rank_could_not_end(monkeypatch, tmp_path):
    assert "allreduce" in kinds_of_an_allreduce(monkeypatch)
    answers = iter([True, False, True])
    with monkeypatch.context() as patch:
        patch.setattr(_waking.Waker, "can_wake_collectives", property(lambda _: next(answers)))
        assert kinds_of_an_allreduce(patch) == {"send", "recv"}
    monkeypatch.setattr(_waking, "_THREADS", tmp_path)
    assert kinds_of_an_allreduce(monkeypatch) == {"send", "recv"}


def test_a_torch_whose_messages_cannot_be_ended_is_refused(monkeypatch):
    monkeypatch.setattr(_waking, "_ABORTS", {None: None})
    with pytest.raises(aiocoll.BackendError, match="no way to end a transfer"):
        local_groups(2, backend="gloo").wait()
