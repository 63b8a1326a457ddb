"""Ports that follow from a job's variables, and how its ranks meet when one is taken."""

import asyncio
import hashlib
import math
import socket
from contextlib import ExitStack
from dataclasses import dataclass, replace

from aiocoll._control import ControlChannel, JoinSpec, join_channel
from aiocoll._control.transport.address import Address

# Below the ports that Linux hands out, and below torch's usual 29400 and 29500.
_JOB_PORTS = range(15000, 25000)
# Above the ports that Linux hands out, and far from those that people give to MASTER_PORT.
_BESIDE_TORCH = range(61000, 65536)
_PORTS_FOR_A_JOB = 3
_SPARE_DELAY = 0.5

# The port that this process took for a job, which all of its groups then share.
_taken: dict[str, int] = {}


@dataclass(frozen=True)
class DerivedAddress:
    """An address whose port nobody chose, so that another job may have arrived at it too."""

    address: Address
    job: str
    spare_ports: tuple[int, ...] = ()
    rank_0_hosts: bool = True
    hosts: bool = False  # Whether this process does, whatever its rank.


def beside_torch(host: str, port: int) -> DerivedAddress:
    """Where to meet, given the address that ``init_process_group`` may want at any time."""
    own = _BESIDE_TORCH[port % len(_BESIDE_TORCH)] if port else 0
    return DerivedAddress(Address("tcp", host, own), f"MASTER_PORT={port}")


def job_ports(job: str) -> list[int]:
    """Distinct ports for a job. Arithmetic on its ids would give whole series of jobs the same."""
    number = int.from_bytes(hashlib.blake2b(job.encode(), digest_size=8).digest())
    share = len(_JOB_PORTS) // _PORTS_FOR_A_JOB
    return [_JOB_PORTS[(number + i * share) % len(_JOB_PORTS)] for i in range(_PORTS_FOR_A_JOB)]


async def join_derived(spec: JoinSpec, offer: bytes, derived: DerivedAddress) -> ControlChannel:
    """The host takes the first port that is free, and the other ranks ask at all of them."""
    hosts = derived.hosts or (spec.rank == 0 and derived.rank_0_hosts)
    spec = replace(spec, job=derived.job, hosts=hosts)
    if not derived.spare_ports:
        return await join_channel(spec, offer)
    if hosts:
        with ExitStack() as held:
            if derived.job not in _taken:
                _taken[derived.job] = _reserve([derived.address.port, *derived.spare_ports], held)
            address = replace(derived.address, port=_taken[derived.job])
            return await join_channel(replace(spec, address=address), offer)
    return await _ask_at_all(replace(spec, outlasts_refusals=True), offer, derived)


def _reserve(ports: list[int], held: ExitStack) -> int:
    holder = held.enter_context(socket.socket())
    for port in ports:
        try:
            holder.bind(("", port))
        except OSError:
            continue
        # Set after the bind, it lets the rendezvous listen, yet stops another job's bind here.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return port
    return ports[0]


async def _ask_at_all(spec: JoinSpec, offer: bytes, derived: DerivedAddress) -> ControlChannel:
    async def ask_at_spare(port: int) -> ControlChannel:
        await asyncio.sleep(_SPARE_DELAY)
        # The usual port keeps the deadline, since its error is the likeliest to say why.
        there = replace(spec, address=replace(derived.address, port=port), join_timeout=math.inf)
        return await join_channel(there, offer)

    asking = [join_channel(spec, offer), *map(ask_at_spare, derived.spare_ports)]
    tasks = [asyncio.ensure_future(each) for each in asking]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    except asyncio.CancelledError:
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, ControlChannel):
                await outcome.close(clean=False)
        raise
    ended = [task for task in tasks if not task.cancelled()]
    return min(ended, key=lambda task: task.exception() is not None).result()
