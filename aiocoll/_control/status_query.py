"""Asks a rendezvous which groups it knows, and their ranks what they wait for."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Literal

from aiocoll._control import labels
from aiocoll._control.rendezvous.client_connection import ClientConnection
from aiocoll._control.rendezvous.locations import Location, locate
from aiocoll._control.transport import messages as msg
from aiocoll._control.transport.address import Address
from aiocoll._control.transport.keys import Keys, derive, for_callee
from aiocoll._core.errors import RendezvousError

# Each connection takes several descriptors.
_MAX_CONNECTIONS = 64
_NO_ANSWER = "no rendezvous answers there. Check the address, and that the job is running"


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
    label: str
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
        connection = ClientConnection(await locate(address, keys is not None), keys)
        if not isinstance(
            overview := await _ask(connection, msg.StatusQuery(), timeout), msg.Overview
        ):
            raise RendezvousError(connection.refusal or _NO_ANSWER)
    except (OSError, RendezvousError) as error:
        raise RendezvousError(f"cannot get the status of {address}: {error}") from None
    slots = asyncio.Semaphore(_MAX_CONNECTIONS)
    live = sorted(overview.live, key=lambda group: group.name)
    return Status(
        await asyncio.gather(*(_inspect(group, keys, timeout, slots) for group in live)),
        [FormingGroup(*each) for each in sorted(overview.forming)],
        overview.joiners,
    )


async def _inspect(
    group: msg.Register, keys: Keys | None, timeout: float, slots: asyncio.Semaphore
) -> LiveGroup:
    roster = group.roster

    async def report_of(rank: int) -> msg.Report | None:
        if roster.ports == (0,):
            return msg.Report({}, [])  # It does not listen, and has no other rank to wait for.
        if rank not in group.gone:
            connection = ClientConnection(
                Location(roster.address(rank)), for_callee(keys, roster.secrets.of(rank))
            )
            with contextlib.suppress(OSError, RendezvousError):
                async with slots:
                    answer = await _ask(connection, msg.Query(roster.id, rank), timeout)
                return answer if isinstance(answer, msg.Report) else None
        return None

    reports = await asyncio.gather(*map(report_of, range(len(roster.ports))))
    # The lowest rank that answers is the hub, which knows best.
    hub = next(filter(None, reports), msg.Report(group.gone, []))
    ranks = []
    for rank, report in enumerate(reports):
        label = labels.decode(roster.labels.of(rank))
        if rank in hub.gone:
            ranks.append(RankStatus(rank, label, "closed" if hub.gone[rank] else "lost", []))
        elif report is None:
            ranks.append(RankStatus(rank, label, "silent", []))
        else:
            waits = [Wait(*each) for each in report.waits]
            if report.regrouping is not None:
                waits.insert(0, Wait(*report.regrouping, hub.late))
            ranks.append(RankStatus(rank, label, "live", waits))
    return LiveGroup(group.name, len(ranks), ranks)


async def _ask(
    connection: ClientConnection, question: msg.Message, timeout: float
) -> msg.Message | None:
    try:
        async with asyncio.timeout(timeout):
            return await connection.ask(question) if await connection.connect(timeout) else None
    except TimeoutError:
        return None
    finally:
        connection.hang_up()
