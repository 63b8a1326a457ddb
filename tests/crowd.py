"""Very many ranks, in a few processes, over real sockets.

with Crowd(folder) as crowd:
    joining, closing = crowd.run(join_ranks, 1024)
"""

import ctypes
import multiprocessing
import os
import resource
import socket
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from third_party import declare

import aiocoll
from aiocoll.backend import Backend

PROCESSES = 4
TIMEOUT = 120

_together = None  # In each process: a barrier with the others.
_learned = {}  # For each rank: the addresses that it was given.


def address_of(rank):
    return b"127.0.0.1:%d" % (20000 + rank)


class AddressesOnly(Backend):
    """Opens as a real engine does, by an exchange of addresses. It carries only the proof."""

    api_version = 1

    def __init__(self, context):
        super().__init__(context)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(_socket_name(context.rank))
        self._early = {}
        _learned[context.rank] = context.exchange(address_of(context.rank))

    def start(self, call):
        """It may block, since the group makes no calls that a close would have to end."""
        name = _socket_name(call.peer)
        if call.kind == "send":
            self._socket.sendto(call.inputs[0].array, name)
        else:
            while name not in self._early:
                data, source = self._socket.recvfrom(2**16)
                self._early[source] = data
            call.outputs[0].array.data[:] = self._early.pop(name)
        call.finish()

    def close(self):
        self._socket.close()


def _socket_name(rank):
    return b"\0aiocoll-crowd-%d-%d" % (os.getppid(), rank)


def join_ranks(ranks, size, port):
    place = {"world_size": size, "address": f"127.0.0.1:{port}", "join_timeout": TIMEOUT}
    joins = []
    if 0 in ranks:
        # Untimed, as the store's server is: ranks that come before the rendezvous try again.
        joins.append(aiocoll.join(rank=0, backend="addresses", **place))
        _await_listener(port)
    _together.wait()
    began = time.monotonic()
    joins += [aiocoll.join(rank=rank, backend="addresses", **place) for rank in ranks if rank]
    groups = [each.wait() for each in joins]
    ended = time.monotonic()
    _together.wait()
    assert [(group.rank, group.world_size) for group in groups] == [(rank, size) for rank in ranks]
    _check([_learned.pop(rank) for rank in ranks], size)
    _together.wait()
    leaving = time.monotonic()
    for closing in [group.close() for group in groups]:
        closing.wait(TIMEOUT)
    return (began, ended), (leaving, time.monotonic())


def _await_listener(port):
    end = time.monotonic() + TIMEOUT
    while time.monotonic() < end:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.005)
    raise TimeoutError("rank 0 did not start the rendezvous")


def store_ranks(ranks, size, port):
    """The same exchange through torch's TCPStore, in the way that takes it the fewest requests."""
    from concurrent.futures import ThreadPoolExecutor
    from datetime import timedelta

    from torch.distributed import TCPStore

    def connect(**options):
        return TCPStore("127.0.0.1", port, timeout=timedelta(seconds=TIMEOUT), **options)

    def exchange(rank):
        store = connect() if rank else server
        store.set(str(rank), address_of(rank))
        if rank == 0:
            store.set("all", b" ".join(store.multi_get(list(map(str, range(size))))))
        return store, store.get("all").split()

    # torch looks up the name of each connection's address, which would time the DNS server.
    ctypes.CDLL(None).__nss_configure_lookup(b"hosts", b"files")
    if 0 in ranks:
        # Untimed, since a client that comes before the server sleeps before it tries again.
        loopback = socket.create_server(("127.0.0.1", port), backlog=size).detach()
        server = connect(is_master=True, wait_for_workers=False, master_listen_fd=loopback)
    _together.wait()
    began = time.monotonic()
    with ThreadPoolExecutor(len(ranks)) as threads:
        outcomes = list(threads.map(exchange, ranks))
    ended = time.monotonic()
    _together.wait()
    _check([addresses for _, addresses in outcomes], size)
    return ((began, ended),)


def _check(views, size):
    expected = list(map(address_of, range(size)))
    assert views and all(view == expected for view in views)


def _prepare(site, barrier):
    global _together
    _together = barrier
    sys.path.insert(0, site)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Crowd:
    def __init__(self, folder):
        declare(folder, addresses=f"{__name__}:AddressesOnly")
        context = multiprocessing.get_context("spawn")
        arguments = str(folder), context.Barrier(PROCESSES, timeout=TIMEOUT)
        self._pool = ProcessPoolExecutor(PROCESSES, context, _prepare, arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pool.shutdown()

    def run(self, work, size):
        """For each step of the work, the seconds from the first rank's start to the last's end."""
        with socket.create_server(("127.0.0.1", 0)) as sock:
            port = sock.getsockname()[1]
        shares = [range(first, size, PROCESSES) for first in range(PROCESSES)]
        jobs = [self._pool.submit(work, share, size, port) for share in shares]
        steps = zip(*(job.result(2 * TIMEOUT) for job in jobs), strict=True)
        return [max(end for _, end in spans) - min(start for start, _ in spans) for spans in steps]
