"""The zmq engine without the core, with all its ranks in this process."""

import itertools
import os
import queue
import resource
import socket
import struct
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np
import pytest
import zmq
from aiocoll_zmq import ZmqBackend, _frames
from aiocoll_zmq._sockets import FRAME_BYTES
from engines import opening

from aiocoll.backend import DONE, Buffer, Call, Context
from aiocoll.testing import Ranks

PATIENCE = 60
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@contextmanager
def engines(n, address="127.0.0.1"):
    openings, _ = opening(ZmqBackend, n, address=address)
    with ExitStack() as stack:
        yield [stack.enter_context(closing(each.result())) for each in openings]


def start(engine, kind, array, peer):
    """Return a function that waits for the call's outcome."""
    outcomes, buffers = queue.SimpleQueue(), [Buffer(array, "uint8")]
    sides = (buffers, []) if kind == "send" else ([], buffers)
    engine.start(Call(kind, *sides, peer=peer, finish=lambda outcome=DONE: outcomes.put(outcome)))
    return lambda: outcomes.get(timeout=PATIENCE)


def noise(size):
    return np.frombuffer(os.urandom(size), "u1")


def assert_moves(group, source=0, target=1, size=FRAME_BYTES + 1):
    data, room = noise(size), np.zeros(size, "u1")
    sent = start(group[source], "send", data, target)
    assert start(group[target], "recv", room, source)() == sent() == DONE
    assert (room == data).all()


def card_of(engine):
    return engine._engine._sockets._peers[engine.context.rank]


def descriptors():
    return len(os.listdir("/dev/fd"))


def status(field):
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
@pytest.mark.parametrize("first", ["send", "recv"])
def test_messages_of_any_size_arrive_in_order(address, first):
    try:
        socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0]).close()
    except OSError:
        pytest.skip(f"this host lacks {address}")
    sizes = [1, FRAME_BYTES - 1, FRAME_BYTES, FRAME_BYTES + 1, 10 * FRAME_BYTES, 7]
    pairs = [(a, b) for a in range(3) for b in range(3) if a != b]
    messages = [(*pair, noise(size), np.zeros(size, "u1")) for size in sizes for pair in pairs]
    with engines(3, address) as group:
        waits = []
        for kind in sorted(["send", "recv"], key=lambda kind: kind != first):
            for source, target, data, room in messages:
                own, array, peer = (
                    (source, data, target) if kind == "send" else (target, room, source)
                )
                waits.append(start(group[own], kind, array, peer))
        assert all(wait() == DONE for wait in waits)
    assert all((data == room).all() for *_, data, room in messages)


@pytest.mark.parametrize("closer", ["send", "recv"])
def test_a_rank_may_close_as_soon_as_its_call_has_finished(closer):
    for _ in range(10):
        data, room = noise(3 * FRAME_BYTES), np.zeros(3 * FRAME_BYTES, "u1")
        with engines(2) as (sender, receiver):
            sides = {
                "send": start(sender, "send", data, 1),
                "recv": start(receiver, "recv", room, 0),
            }
            assert sides.pop(closer)() == DONE
            (sender if closer == "send" else receiver).close()
            assert sides.popitem()[1]() == DONE and (room == data).all()


@pytest.mark.parametrize("fault", ["lost", "repeated", "too short"])
def test_a_frame_out_of_place_fails_the_receive(monkeypatch, fault):
    send = _frames.Frames.send

    def faulty(frames, name, header, address=0, size=0):
        second = size and header == struct.pack("<QQ", 0, FRAME_BYTES)
        for _ in range({"lost": 0, "repeated": 2}.get(fault, 1) if second else 1):
            send(frames, name, header, address, size - (second and fault == "too short"))

    monkeypatch.setattr(_frames.Frames, "send", faulty)
    with engines(2) as (sender, receiver):
        sent = start(sender, "send", noise(4 * FRAME_BYTES), 1)
        error = start(receiver, "recv", np.zeros(4 * FRAME_BYTES, "u1"), 0)()
        assert isinstance(error, ConnectionError)
        assert start(receiver, "recv", np.zeros(1, "u1"), 0)().args == error.args
    assert isinstance(sent(), ConnectionError)


def test_a_connection_that_ends_fails_its_sends_and_no_others():
    with engines(3) as group:
        assert_moves(group)
        sent = start(group[0], "send", noise(10), 1)
        group[1].close()
        assert "was closed" in str(sent())
        assert "was closed" in str(start(group[0], "send", noise(10), 1)())
        assert f"{card_of(group[1]).port} " in str(start(group[2], "send", noise(10), 1)())
        assert_moves(group, 0, 2)


def count_connections():
    with engines(12) as group:
        before = descriptors()
        assert_moves(group, 3, 7)
        assert_moves(group, 3, 7)
        return descriptors() - before


def break_often(times):
    """What is left by all but the first few breaks: descriptors, threads and KiB."""
    data, room = noise(2**23), np.zeros(2**23, "u1")
    for count in range(-5, times):
        if count == 0:
            before = np.array([descriptors(), status("Threads"), status("VmRSS")])
        room[:] = 0
        with engines(2) as group:
            waits = [start(group[0], "send", data, 1) for _ in range(20)]
            waits += [start(group[1], "recv", room, 0) for _ in range(19)]
            while not room[:100].any():
                time.sleep(0.001)
            group[count % 2].close()
        assert {type(wait()) for wait in waits} >= {ConnectionError}
    end = time.monotonic() + PATIENCE
    while status("Threads") > before[1] and time.monotonic() < end:  # The kernel lists them longer.
        time.sleep(0.01)
    return (np.array([descriptors(), status("Threads"), status("VmRSS")]) - before).tolist()


def sockets_in_a_forked_child():
    with engines(2) as group:
        assert_moves(group)
        if (child := os.fork()) == 0:
            with open("/proc/self/net/tcp") as table:
                inodes = {f"socket:[{row.split()[9]}]" for row in table}
            links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
            os._exit(sum(os.path.basename(link) in inodes for link in links))
        held = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert_moves(group)
        return held


@contextmanager
def descriptors_left(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    with ExitStack() as taken:
        taken.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        with ExitStack() as spared, suppress(OSError):
            for number in itertools.count():
                (spared if number < count else taken).callback(os.close, os.dup(2))
        yield


def run_out_of_descriptors():
    place = {"rank": 0, "world_size": 2, "hosts": [b""] * 2, "address": "127.0.0.1"}
    for count in range(12):
        with descriptors_left(count), pytest.raises(OSError, match="Too many open files"):
            ZmqBackend(Context(**place, exchange=lambda card: [card] * 2))
    with engines(2) as (sender, _), descriptors_left(0):
        assert "Too many open files" in str(start(sender, "send", noise(1), 1)())
    with engines(2) as (sender, receiver), descriptors_left(1):
        start(sender, "send", noise(1), 1)
        assert "Too many open files" in str(start(receiver, "recv", np.zeros(1, "u1"), 0)())


def use_resources():
    run_out_of_descriptors()
    return count_connections(), sockets_in_a_forked_child(), break_often(20)


@linux_only
def test_it_takes_only_what_it_needs_and_leaves_nothing():
    # In a process of its own, where nothing else opens or frees anything.
    # glibc gives new threads further arenas, up to a limit, and each keeps some free memory.
    env = {"MALLOC_ARENA_MAX": "1"}
    ((connections, inherited, left),) = Ranks.run(use_resources, 1, env=env, timeout=100)
    assert (connections, inherited) == (2, 0)  # Both ends of one connection
    assert left[0] == 0 and left[1] <= 0 and left[2] < 16 * 2**10


def test_callers_without_the_secrets_do_no_harm():
    with engines(2) as group, ExitStack() as stack:
        card = card_of(group[1])
        for greeting in [b""] * 200 + [b"GET / HTTP/1.0\r\n\r\n", b"\xff" * 100, b"\x01\x00"]:
            stack.enter_context(socket.create_connection((card.ip, card.port))).sendall(greeting)
        received = start(group[1], "recv", room := np.zeros(4, "u1"), 0)
        context = stack.enter_context(zmq.Context())
        own_name = card_of(group[0]).name
        # Each knows one of the two secrets. A stranger knows neither.
        for key, name in (card.public_key, b"guess"), (zmq.curve_keypair()[0], own_name):
            caller = stack.enter_context(context.socket(zmq.DEALER))
            caller.linger, caller.routing_id, caller.curve_serverkey = 0, name, key
            caller.curve_publickey, caller.curve_secretkey = zmq.curve_keypair()
            events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            monitor = stack.enter_context(caller.get_monitor_socket(events))
            stack.callback(caller.disable_monitor)
            caller.connect(card.endpoint)
            caller.send(b"")
            caller.send_multipart([struct.pack("<QQ", 0, 0), b"fake"])
            assert monitor.poll(PATIENCE * 1000)
        assert start(group[0], "send", np.frombuffer(b"real", "u1"), 1)() == received() == DONE
        assert room.tobytes() == b"real"
        assert_moves(group)
