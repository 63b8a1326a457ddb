"""Faults and surroundings that no public call, backend or signal can cause on one machine."""

import asyncio
import os
import pkgutil
import signal
import threading

from aiocoll._algorithms.topology import Topology
from aiocoll._backends import selection
from aiocoll._core import reactor
from aiocoll._log import host_opening, tcp

# The function that each step begins with, and the arguments that tests use.
_STEPS = {
    # Of a join, a shrink or a grow:
    "admitted": "aiocoll._control.joining:check_reachable",
    "connecting": "aiocoll._control:ControlChannel.connected",
    "opening": "aiocoll._runtime.lifecycle:GroupRuntime.open_on",
    "reconnecting": "aiocoll._control:ControlChannel.once_connected",
    "sharing memory": "aiocoll._log.shared_memory:SharedMemory.__init__",  # (self, context)
    "voting": "aiocoll._control.membership.vote:Regroup.advance",
    # Of an operation:
    "building an object": "aiocoll._ops.codec:build",  # (name of its type, state)
    "calling back": "aiocoll._core.future:Future._run_callbacks",  # (future)
    "collecting": "aiocoll._log.endpoint:Log._report_one",
    "completing a future": "aiocoll._core.future:Future._complete",  # (future)
    "explaining a failure": "aiocoll._runtime.submitter:Submitter.explain",  # (self, outcome)
    "launching a slice": "aiocoll._backends.launcher:Launcher.launch",
    "listing what waits": "aiocoll._log.endpoint:Log.waiting",
    "packing an array": "aiocoll._arrays.adapter:Array.assign",
    "probing a path": "aiocoll._log.tcp:Probes.send",
    "submitting": "aiocoll._runtime.operation:Operation._submit",  # (future, call)
    # Of weight sync:
    "comparing trainers": "aiocoll.weights._replicated:_checksums",
    "meeting a neighbour": "aiocoll.weights._connections:Connections.join",
    "packing a bucket": "aiocoll.weights._packing:Snapshot.pack",  # (self, bucket, buffer)
    "bucketing for a subscriber": "aiocoll.weights._session:make_bucketing",
    "unpacking a bucket": "aiocoll.weights._unpacking:Assembly.unpack",
}


def instead(monkeypatch, step, action):
    """``action(original, *arguments)`` takes the place of that step, in this whole process."""
    original = pkgutil.resolve_name(_STEPS[step])
    owner, _, name = _STEPS[step].replace(":", ".").rpartition(".")

    def replaced(*arguments, **options):
        return action(original, *arguments, **options)

    monkeypatch.setattr(pkgutil.resolve_name(owner), name, replaced)


def before(monkeypatch, step, action):
    """``action(*arguments)`` runs first, on the step's thread."""

    def both(original, *arguments, **options):
        action(*arguments)
        return original(*arguments, **options)

    instead(monkeypatch, step, both)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def on_call(number, action):
    """An action for `before` that acts only in that call, counted from 0."""
    calls = iter(range(number, -1, -1))
    return lambda *_: next(calls, None) == 0 and action()


def hold_opening(monkeypatch, rank):
    """Stop the rank's next group just before its backend opens. Other ranks here go on."""
    reached, resume = threading.Event(), threading.Event()

    async def held(open_on, runtime, *rest):
        if runtime.rank == rank and not reached.is_set():
            reached.set()
            while not resume.is_set():
                await asyncio.sleep(0.005)
        return await open_on(runtime, *rest)

    instead(monkeypatch, "opening", held)
    return reached, resume


def log_over_network(monkeypatch, when=lambda: True):
    """Ranks share no memory, so their log goes over ZeroMQ, as it does between hosts."""
    share = selection.all_share_memory
    monkeypatch.setattr(selection, "all_share_memory", lambda offers: not when() and share(offers))


def place_on_hosts(monkeypatch, hosts):
    """Ranks move their data in two levels, as if rank ``r`` were on ``hosts[r]``."""
    names = [host.encode() for host in hosts]
    monkeypatch.setattr(host_opening, "Topology", lambda rank, _: Topology(rank, names))


def hide_tcp_connections(monkeypatch):
    """As off Linux, or with an engine that does not use TCP."""
    monkeypatch.setattr(tcp, "connections", dict)


def refuse_buffers(monkeypatch):
    """The buffer protocol raises BufferError. On Python 3.11 no class can define it."""

    def refuse(given):
        raise BufferError

    monkeypatch.setattr("aiocoll._arrays.adapter.memoryview", refuse, raising=False)


def start_under(monkeypatch, environments):
    """This process's ancestors have these variables, the parent first."""
    from aiocoll._launch.launchers import ancestors

    found = [(0, b"", environ) for environ in environments]
    monkeypatch.setattr(ancestors, "ancestors", lambda: iter(found))


def derive_ports(monkeypatch, found):
    """Every Slurm step arrives at these ports at once, and every MASTER_PORT at the first."""
    from aiocoll._launch.launchers import ports, slurm

    monkeypatch.setattr(slurm, "job_ports", lambda job: found)
    monkeypatch.setattr(ports, "_BESIDE_TORCH", found[:1])
    monkeypatch.setattr(ports, "_SPARE_DELAY", 0)


def cut_log(group):
    """This rank's link to the log fails, while its heartbeats go on."""
    group._dispatcher.native.detach()


def cut_control(group):
    """The others see this rank die, while its engine stays as it is."""
    reactor.spawn(group._runtime.control.close(clean=False))


def ignore_reports(monkeypatch, hub):
    """The hub answers nothing that other ranks tell it, as if it were frozen."""
    monkeypatch.setattr(hub._runtime, "from_rank", lambda rank, data: None)


def give_up_on(group, ranks):
    """This rank takes those for lost, although they are well."""
    group._dispatcher.break_group(ranks)


def block_thread(party):
    """A publisher or a subscriber runs no Python until the event that this gives is set."""
    party._call((resume := threading.Event()).wait)
    return resume
