"""A process that holds one rank of a group for each of its devices."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from aiocoll._api.group import Group
from aiocoll._api.hints import Key
from aiocoll._api.local_ranks import LocalJoins, LocalRanks
from aiocoll._api.pending_join import Join
from aiocoll._arrays.dtypes import Op
from aiocoll._core.derived import derive
from aiocoll._core.future import Future, unlogged
from aiocoll._core.limits import MAX_RANKS
from aiocoll._core.validation import check_count, check_name, check_rank
from aiocoll._launch.environment import discover
from aiocoll._ops.steps import Plan

T = TypeVar("T")

_ONE_PER_DEVICE = ("t", "out", "stream")


def join_devices(
    devices: Sequence[object],
    name: str = "default",
    *,
    process_rank: int | None = None,
    process_count: int | None = None,
    address: str | None = None,
    token: str | None = None,
    **options: Any,
) -> Join["DeviceGroups"]:
    """Start joining a group in which this process holds one rank for each of its devices.

    Its ranks are ``process_rank * len(devices) + i``. The result is used as that of `join`.

    Args:
        devices: Each as `join`'s ``device``. Every process gives as many.
        name: The group's name.
        process_rank, process_count: This process's number, and how many there are. By default they
            are discovered as `join` discovers the rank and the world size.
        address, token: As for `join`.
        options: `join`'s other arguments, apart from ``rank``, ``world_size`` and ``device``.

    Raises:
        TypeError, ValueError: At the call, for a bad argument.
        RendezvousError, BackendUnavailableError: As for `join`.

    Example::

        async with aiocoll.join_devices(["cuda:0", "cuda:1"]) as groups:
            await groups.allreduce([on_first, on_second])
    """
    check_name(name)
    if isinstance(devices, str | bytes) or not isinstance(devices, Sequence):
        raise TypeError(f'devices must be a list, such as ["cuda:0", "cuda:1"], not {devices!r}')
    if not devices:
        raise ValueError("devices is empty. Name one for each rank that this process is to hold")
    if taken := sorted(options.keys() & {"rank", "world_size", "device"}):
        raise TypeError(f"{taken[0]}= follows from devices, process_rank= and process_count=")
    count = MAX_RANKS if process_count is None else check_count(process_count, "process_count")
    if process_rank is not None:
        check_rank(process_rank, "process_rank", count)
    place = discover(process_rank, process_count, address, token)
    first, size = place.rank * len(devices), place.world_size * len(devices)
    options.update(world_size=size)
    private = place.address is None and place.store is None
    if not private:
        options.update(address=address, token=token)
    own = [{"rank": rank, "device": device} for rank, device in enumerate(devices, first)]
    joins = LocalJoins(name, own, options, private=private)

    async def form() -> DeviceGroups:
        return DeviceGroups(await joins.formed())

    return Join(form)


class DeviceGroups(LocalRanks):
    """This process's ranks, in the order of its devices. Made by `aiocoll.join_devices`.

    Each collective is that of `Group`, started on all of them. It raises the same errors, and
    resolves to a list with each one's result. ``t``, ``out`` and ``stream`` are lists with an item
    for each device; ``root`` is a rank of the whole group. Everything else, such as a message, is
    asked of the one rank that it concerns.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = tuple(groups)

    @overload
    def __getitem__(self, index: int) -> Group: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Group]: ...

    def __getitem__(self, index: int | slice) -> Group | Sequence[Group]:
        return self._groups[index]

    def __len__(self) -> int:
        return len(self._groups)

    def __repr__(self) -> str:
        name, size, ranks = self[0].name, self[0].world_size, [group.rank for group in self]
        return f"<aiocoll.DeviceGroups {name!r}, ranks {ranks} of {size}>"

    def allreduce(self, t: Sequence[T], op: Op = "sum", **options: Any) -> Future[list[T]]:
        """Reduce ``t`` over all ranks, in place: `Group.allreduce` on each device.

        Args:
            t: An array, or a container of them, for each device.
            op: "sum", "prod", "min", "max", "avg", "and", "or" or "xor", or a `ReduceOp`.
            options: ``key``, ``timeout``, and a list for ``stream``.
        """
        return self._start("allreduce", t=t, op=op, **options)

    def reduce(self, t: Sequence[T], root: int = 0, **options: Any) -> Future[list[T]]:
        """Reduce ``t`` over all ranks into the root's: `Group.reduce` on each device.

        Args:
            t: An array, or a container of them, for each device.
            root: The rank that gets the result.
            options: ``op``, ``key``, ``timeout``, and a list for ``stream``.
        """
        return self._start("reduce", t=t, root=root, **options)

    def broadcast(self, t: Sequence[T], root: int = 0, **options: Any) -> Future[list[T]]:
        """Copy the root's ``t`` into every rank's: `Group.broadcast` on each device.

        Args:
            t: An array, or a container of them, for each device.
            root: The rank that has the values.
            options: ``key``, ``timeout``, and a list for ``stream``.
        """
        return self._start("broadcast", t=t, root=root, **options)

    def allgather(self, t: Sequence[Any], **options: Any) -> Future[list[Any]]:
        """Give every rank all ranks' arrays: `Group.allgather` on each device.

        Args:
            t: An array for each device.
            options: ``concat``, ``key``, ``timeout``, and lists for ``out`` and ``stream``.
        """
        return self._start("allgather", t=t, **options)

    def gather(self, t: Sequence[Any], root: int = 0, **options: Any) -> Future[list[Any]]:
        """Give the root all ranks' arrays: `Group.gather` on each device.

        Args:
            t: An array for each device.
            root: The rank that gets them.
            options: ``concat``, ``key``, ``timeout``, and lists for ``out`` and ``stream``.
        """
        return self._start("gather", t=t, root=root, **options)

    def allgatherv(self, t: Sequence[Any], **options: Any) -> Future[list[Any]]:
        """List every rank's array, where their lengths differ: `Group.allgatherv` on each device.

        Args:
            t: An array for each device.
            options: ``key``, ``timeout``, and a list for ``stream``.
        """
        return self._start("allgatherv", t=t, **options)

    def reduce_scatter(self, t: Sequence[Any], op: Op = "sum", **options: Any) -> Future[list[Any]]:
        """Reduce ``t``, and give each rank its share: `Group.reduce_scatter` on each device.

        Args:
            t: An array for each device, whose dimension 0 divides among the ranks.
            op: "sum", "prod", "min", "max", "avg", "and", "or" or "xor", or a `ReduceOp`.
            options: ``key``, ``timeout``, and lists for ``out`` and ``stream``.
        """
        return self._start("reduce_scatter", t=t, op=op, **options)

    def scatter(
        self, t: Sequence[Any] | None = None, root: int = 0, **options: Any
    ) -> Future[list[Any]]:
        """Give each rank its part of what the root has: `Group.scatter` on each device.

        Args:
            t: An item for each device, of which only the root's is read. A process that does not
                hold the root may leave it out.
            root: The rank that has it.
            options: ``like``, ``key``, ``timeout``, and lists for ``out`` and ``stream``.
        """
        return self._start("scatter", t=t, root=root, **options)

    def alltoall(self, t: Sequence[Any], **options: Any) -> Future[list[Any]]:
        """Send a part to each rank, and get one from each: `Group.alltoall` on each device.

        Args:
            t: An array, or a list with one for each rank, for each device.
            options: ``key``, ``timeout``, and lists for ``out`` and ``stream``.
        """
        return self._start("alltoall", t=t, **options)

    def barrier(self, **options: Any) -> Future[list[None]]:
        """Resolve once every rank has called it: `Group.barrier` on each device.

        Args:
            options: ``key`` and ``timeout``.
        """
        return self._start("barrier", **options)

    def _start(self, kind: str, key: Key | None = None, **arguments: Any) -> Future[list[Any]]:
        """Every rank counts the call, even if it is refused, so that all stay in step."""
        parts: list[Future[Any]] = []
        errors: list[Exception] = []
        for index, group in enumerate(self):
            try:
                parts.append(self._start_on(index, group, kind, key, arguments))
            except Exception as error:
                errors.append(error)
        if errors:
            for part in parts:
                unlogged(part).withdraw()
            raise errors[0]
        return derive(parts, list)

    def _start_on(
        self, index: int, group: Group, kind: str, key: Key | None, arguments: dict[str, Any]
    ) -> Future[Any]:
        own = dict(arguments)
        for name in _ONE_PER_DEVICE:
            if (items := own.get(name)) is not None:
                if flaw := _flaw(items, name, len(self)):
                    return group._collective(kind, key, None, None, _refusing, flaw)
                own[name] = items[index]
        method: Callable[..., Future[Any]] = getattr(group, kind)
        return method(key=key, **own)


def _flaw(items: object, name: str, count: int) -> Exception | None:
    wanted = f"{name} must be a list with an item for each of the {count} devices"
    if not isinstance(items, list | tuple):
        return TypeError(f"{wanted}, not {type(items).__name__}")
    return None if len(items) == count else ValueError(f"{wanted}, not {len(items)}")


def _refusing(operands: object, error: Exception) -> Plan[None]:
    yield from ()
    raise error
