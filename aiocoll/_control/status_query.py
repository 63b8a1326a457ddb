"""Asks a rendezvous which groups it knows, and their ranks what they wait for."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Literal

from aiocoll._control.rendezvous.calls import Call, RendezvousCall
from aiocoll._control.rendezvous.endpoints import locate
from aiocoll._control.transport.address import Address
from aiocoll._control.transport.keys import Keys, derive, for_callee
from aiocoll._control.transport.messages import (
    Message,
    Overview,
    Query,
    Register,
    Report,
    StatusQuery,
)
from aiocoll._core.errors import RendezvousError

# Each call takes several descriptors.
_MAX_CALLS = 64


@dataclass
class Wait:
    """An unfinished operation, its age, and the ranks that it waits for."""

    operation: str
    seconds: float
    ranks: list[int]


@dataclass
class RankStatus:
    """One rank of a live group. A silent one did not answer, but has not been given up."""

    rank: int
    state: Literal["live", "silent", "closed", "lost"]
    waits: list[Wait]


@dataclass
class LiveGroup:
    """A group that has formed."""

    name: str
    world_size: int
    ranks: list[RankStatus]


@dataclass
class FormingGroup:
    """A group that still waits for the ``missing`` ranks."""

    name: str
    world_size: int
    missing: list[int]


@dataclass
class Status:
    """What ``aiocoll status`` shows. ``joiners`` counts the newcomers that wait, by name."""

    groups: list[LiveGroup]
    forming: list[FormingGroup]
    joiners: dict[str, int]


async def query_status(address: Address, token: str | None, timeout: float) -> Status:
    """Ask, on the reactor. The rendezvous and each rank get ``timeout`` to answer."""
    keys = await derive(token)
    try:
        overview = await _overview(address, keys, timeout)
    except (OSError, RendezvousError) as error:
        raise RendezvousError(f"cannot get the status of {address}: {error}") from None
    slots = asyncio.Semaphore(_MAX_CALLS)
    live = sorted(overview.live, key=lambda group: group.name)
    return Status(
        await asyncio.gather(*(_inspect(group, keys, timeout, slots) for group in live)),
        [FormingGroup(*each) for each in sorted(overview.forming)],
        overview.joiners,
    )


async def _overview(address: Address, keys: Keys | None, timeout: float) -> Overview:
    why = None
    if (found := (await locate(address, keys is not None)).find()) is not None:
        call = RendezvousCall(found, timeout, keys)
        if isinstance(answer := await _ask(call, StatusQuery(), timeout), Overview):
            return answer
        why = await call.refusal()
    raise RendezvousError(
        why or "no rendezvous answers there. Check the address, and that the job is running"
    )


async def _inspect(
    group: Register, keys: Keys | None, timeout: float, slots: asyncio.Semaphore
) -> LiveGroup:
    ips = group.ips.unpack()

    async def report_of(rank: int) -> Report | None:
        if len(ips) == 1 and not group.ports[0]:
            return Report({}, [])  # It does not listen, and has no other rank to wait for.
        if rank in group.gone:
            return None
        address = Address("tcp", ips[rank].decode(errors="replace"), group.ports[rank])
        async with slots:
            with contextlib.suppress(OSError, RendezvousError):
                call = Call(address, timeout, for_callee(keys, group.secrets.of(rank)))
                answer = await _ask(call, Query(group.id, rank), timeout)
                return answer if isinstance(answer, Report) else None
        return None

    reports = await asyncio.gather(*map(report_of, range(len(ips))))
    # The lowest rank that answers is the hub, which knows best.
    hub = next(filter(None, reports), Report(group.gone, []))
    gone = hub.gone
    ranks = []
    for rank, report in enumerate(reports):
        if rank in gone:
            ranks.append(RankStatus(rank, "closed" if gone[rank] else "lost", []))
        elif report is None:
            ranks.append(RankStatus(rank, "silent", []))
        else:
            waits = [Wait(*each) for each in report.waits]
            if report.regrouping is not None:
                waits.insert(0, Wait(*report.regrouping, hub.late))
            ranks.append(RankStatus(rank, "live", waits))
    return LiveGroup(group.name, len(ranks), ranks)


async def _ask(call: Call, question: Message, timeout: float) -> Message | None:
    try:
        async with asyncio.timeout(timeout):
            return await call.ask(question) if await call.connect() else None
    except TimeoutError:
        return None
    finally:
        call.hang_up()
