"""The ways into a group."""

import asyncio
import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from time import monotonic
from typing import Literal

from aiocoll._api.group import Group
from aiocoll._api.pending_join import Join
from aiocoll._arrays.binding import parse_device
from aiocoll._backends.discovery import AUTO
from aiocoll._backends.selection import make_offer
from aiocoll._control import JoinSpec, join_running_channel
from aiocoll._control.deadline import until, with_grace
from aiocoll._control.labels import check_label
from aiocoll._core.errors import (
    BackendUnavailableError,
    GroupClosedError,
    PeerLostError,
    RendezvousError,
)
from aiocoll._core.threads import run_alone
from aiocoll._core.validation import check_name, check_seconds, check_timeout, integer
from aiocoll._launch.environment import Placement, discover, discover_address, discover_auto, meet
from aiocoll._runtime.lifecycle import GroupRuntime, Settings
from aiocoll._runtime.stalls import stall_seconds

HEARTBEAT = 10


def join(
    name: str = "default",
    *,
    rank: int | Literal["auto"] | None = None,
    world_size: int | None = None,
    address: str | None = None,
    label: str | None = None,
    backend: str | Mapping[str, str] = AUTO,
    device: object = None,
    token: str | None = None,
    check: bool = True,
    op_timeout: float | None = None,
    join_timeout: float = 300,
    heartbeat_timeout: float = HEARTBEAT,
) -> Join[Group]:
    """Start joining a group. Await the result, call its ``wait()``, or use it as a context manager.

    The rank, the world size and the address come from torch.distributed or the launcher unless they
    are given. With neither, the group has this one rank.

    Args:
        name: Tells the groups of one job apart. All ranks give the same.
        rank: This process's number, from 0. With ``"auto"``, as for a web server's workers, the
            rendezvous gives out the numbers and the first process to come hosts it. That needs
            ``world_size`` and an address. One that comes to a running group which has lost a rank
            waits for `Group.replace`.
        world_size: How many ranks the group has.
        address: The rendezvous, where the ranks meet: ``tcp://host:port``, ``host:port``,
            ``ipc://path`` or ``file://path``.
        label: This rank's name in `Group.labels`, errors and traces: up to 128 bytes of printable
            text that no other rank of the group has. By default its host and process id.
        backend: A name from `backends`, ``{"cpu": name, "cuda": name}``, or ``"auto"``:
            ``AIOCOLL_BACKEND`` if that is set, and otherwise the best that every rank has.
        device: ``"cpu"``, or this rank's GPU, such as ``"cuda:0"``, whose backend then opens at the
            join. By default the GPU of the rank's first CUDA array.
        token: A secret that all ranks share. By default ``AIOCOLL_TOKEN``.
        check: False refuses keys. Calls are matched either way.
        op_timeout: Seconds for an operation that gives no ``timeout``. None is no limit.
        join_timeout: Seconds from this call until the group works. It also limits `Group.split`,
            `Group.shrink`, `Group.grow` and `Group.replace`.
        heartbeat_timeout: Seconds of silence after which a rank counts as lost.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        RendezvousError: The group could not form, the label is taken, or no place is left.
        BackendUnavailableError: The ranks have no backend that suits.

    Example::

        async with aiocoll.join() as group:
            total = await group.allreduce(np.ones(4))
    """
    check_name(name)
    if not isinstance(rank, str):
        place = discover(rank, world_size, address, token)
    elif rank == "auto":
        place = discover_auto(world_size, address, token)
    else:
        raise TypeError(f'rank must be an int or "auto", not the str {reprlib.repr(rank)}')
    settings = _settings(place, backend, device, check, op_timeout, join_timeout, heartbeat_timeout)
    return _start(name, place, settings, check_label(label))


def join_at(
    name: str, place: Placement, join_timeout: float, heartbeat_timeout: float
) -> Join[Group]:
    """`join` with its default options, for a caller that knows its place already."""
    settings = _settings(place, AUTO, None, True, None, join_timeout, heartbeat_timeout)
    return _start(name, place, settings)


def join_as_guest(
    name: str,
    *,
    rank: int,
    world_size: int,
    address: str,
    backend: str | Mapping[str, str] = AUTO,
    token: str | None = None,
    join_timeout: float = 300,
) -> Join[Group]:
    """Start joining a group at a rendezvous that another group or program hosts.

    It is as `join`, except that not even rank 0 starts the rendezvous: it waits for one. So a
    process that comes early, or has the wrong token, never takes the address from its owner.

    Args:
        name, rank, world_size, address, backend, token, join_timeout: As for `aiocoll.join`.

    Raises:
        RankTakenError: Another process has this rank.
        RendezvousError: The group could not form.
    """
    check_name(name)
    place = discover(rank, world_size, address, token)
    settings = _settings(place, backend, None, True, None, join_timeout, HEARTBEAT)
    return _start(name, place, settings, hosts=False)


def join_subgroup(
    parent: Group,
    name: str,
    ranks: Sequence[int],
    *,
    join_timeout: float = 300,
    heartbeat_timeout: float | None = None,
    check: bool | None = None,
) -> Join[Group]:
    """Start joining a group of these ranks of ``parent``, numbered in the order given.

    Unlike `Group.split`, only they call, and the other ranks may be busy or even dead. It has the
    parent's other settings, and shares its connections and threads.

    Args:
        parent: An open group.
        name: The new group's name.
        ranks: Distinct ranks of ``parent``, this one among them. All give the same list.
        join_timeout: Seconds from this call until the group works.
        heartbeat_timeout, check: As for `aiocoll.join`. By default the parent's.

    Raises:
        ValueError: At the call, if ``ranks`` is not as above.
        GroupClosedError: This rank has closed ``parent``.
    """
    check_name(name)
    members = [integer(rank, "a rank") for rank in ranks]
    if parent.rank not in members or len({*members} & {*range(parent.world_size)}) < len(members):
        raise ValueError(
            f"ranks must be distinct, from 0 to {parent.world_size - 1}, and include this one, "
            f"{parent.rank}. They are {reprlib.repr(members)}"
        )
    settings = replace(
        parent._runtime.settings, join_timeout=check_seconds(join_timeout, "join_timeout")
    )
    if heartbeat_timeout is not None:
        settings = replace(
            settings, heartbeat_timeout=check_timeout(heartbeat_timeout, "heartbeat_timeout")
        )
    if check is not None:
        settings = replace(settings, check=bool(check))
    deadline = monotonic() + settings.join_timeout
    # Its channel says so only later, and in a forked child never.
    closed = parent._runtime.dispatcher.closed

    async def form() -> Group:
        if closed:
            raise GroupClosedError(
                f"group {parent.name!r} is closed on rank {parent.rank}, or belongs to the parent "
                f"process, so its subgroup {name!r} cannot be formed"
            )
        return Group(await parent._runtime.subgroup(members, name, settings, deadline), members)

    return Join(form)


def _start(
    name: str,
    place: Placement,
    settings: Settings,
    label: str | None = None,
    running: bool = False,
    hosts: bool | None = None,
) -> Join[Group]:
    timeouts = settings.join_timeout, settings.heartbeat_timeout
    spec = JoinSpec(name, place.rank, place.world_size, place.address, place.token, *timeouts)
    spec = replace(spec, label=label, auto=place.auto, hosts=hosts)

    async def form() -> Group:
        offer = await _offer(spec, settings)
        while True:
            if running:
                control = await join_running_channel(spec, offer)
            else:
                control = await meet(spec, offer, place.store or place.derived, place.advice)
            try:
                runtime = await GroupRuntime.open(control, name, settings, spec.deadline)
            except PeerLostError:
                # The group that admitted this process starts again without the rank that died.
                if control.admitted_to is None or monotonic() >= spec.deadline:
                    raise
            else:
                return Group(runtime, control.admitted_to)

    return Join(form)


def join_running(
    name: str = "default",
    *,
    address: str | None = None,
    label: str | None = None,
    backend: str | Mapping[str, str] = AUTO,
    device: object = None,
    token: str | None = None,
    check: bool = True,
    op_timeout: float | None = None,
    join_timeout: float = 300,
    heartbeat_timeout: float = HEARTBEAT,
) -> Join[Group]:
    """Wait at a group's rendezvous until its ranks call `Group.grow` or `Group.replace`.

    The result is used as that of `join`.

    Args:
        name: The running group's name.
        address: Its rendezvous. By default it is discovered, as by `join`.
        label: As for `join`. In `Group.replace`, a lost rank's label gets that rank's number.
        join_timeout: Seconds from this call until this process is in a group that works.
        backend, device, token, check, op_timeout, heartbeat_timeout: As for `join`.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        RendezvousError: There is no address, or this process was not admitted in time.

    Example::

        group = await aiocoll.join_running(address="node0:29400")
    """
    check_name(name)
    place = discover_address(address, token)
    settings = _settings(place, backend, device, check, op_timeout, join_timeout, heartbeat_timeout)
    return _start(name, place, settings, check_label(label), running=True)


def _settings(
    place: Placement,
    backend: object,
    device: object,
    check: bool,
    op_timeout: float | None,
    join_timeout: float,
    heartbeat_timeout: float,
) -> Settings:
    on_gpu, ordinal = parse_device(device)
    wanted, for_cuda = _wanted(backend)
    if wanted == AUTO and for_cuda in (None, AUTO):
        wanted, for_cuda = place.backend or AUTO, None
    trace_folder = os.environ.get("AIOCOLL_TRACE", "").strip()
    return Settings(
        backend=wanted,
        cuda_backend=for_cuda,
        on_gpu=on_gpu,
        ordinal=ordinal,
        check=bool(check),
        op_timeout=check_seconds(op_timeout, "op_timeout"),
        join_timeout=check_seconds(join_timeout, "join_timeout"),
        heartbeat_timeout=check_timeout(heartbeat_timeout, "heartbeat_timeout"),
        stall_seconds=stall_seconds(),
        trace_folder=os.path.abspath(os.path.expanduser(trace_folder)) if trace_folder else None,
    )


async def _offer(spec: JoinSpec, settings: Settings) -> bytes:
    def look() -> bytes:
        if settings.on_gpu:
            from aiocoll._cuda.device import require_gpu  # Host arrays never load it.

            require_gpu(settings.ordinal)
        wanted, for_cuda = settings.backend, settings.cuda_backend
        return make_offer(wanted, settings.check, for_cuda, has_device=settings.on_gpu).encode()

    try:
        async with until(with_grace(spec.deadline)):
            # Plugins are imported here, which would hold up the reactor.
            return await asyncio.wrap_future(run_alone(look, "aiocoll-plugins"))
    except TimeoutError:
        raise RendezvousError(
            f"could not join group {spec.name!r}: timed out after {spec.join_timeout:g} s while "
            "this process loaded its backends. Name one with backend=, or raise join_timeout"
        ) from None


def _wanted(backend: object) -> tuple[str, str | None]:
    """The names for host and CUDA arrays. A lone name comes first, whichever it serves."""
    if not isinstance(backend, Mapping):
        return _name(backend), None
    for device, name in backend.items():
        if device not in ("cpu", "cuda") and _name(name) != AUTO:
            raise BackendUnavailableError(f"no backend moves arrays on device {device!r}")
    return _name(backend.get("cpu", AUTO)), _name(backend.get("cuda", AUTO))


def _name(backend: object) -> str:
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name or a dict of names, not {type(backend).__name__}")
    return backend.strip().lower()
