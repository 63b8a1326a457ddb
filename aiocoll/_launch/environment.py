"""Works out a process's place in a group from arguments and its launcher, and meets the others."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from aiocoll._control import ControlChannel, JoinSpec, join_channel
from aiocoll._control.transport.address import Address, parse_address
from aiocoll._core.errors import RendezvousError
from aiocoll._core.limits import MAX_RANKS
from aiocoll._core.validation import check_count, integer
from aiocoll._launch.launchers import slurm
from aiocoll._launch.launchers.known import OWN, Meeting
from aiocoll._launch.launchers.ports import DerivedAddress, join_derived
from aiocoll._launch.launchers.sources import check_alone, sources
from aiocoll._launch.launchers.store import SharedStore, introduced
from aiocoll._launch.launchers.variables import Environ, Found, text


@dataclass(frozen=True)
class Placement:
    """A process's rank, the size of its group, and where that meets."""

    rank: int
    world_size: int
    address: Address | None
    token: str | None = field(repr=False)
    backend: str | None
    store: SharedStore | None = None  # In place of the address, which `meet` gets from it.
    derived: DerivedAddress | None = None  # More about the address, if nobody chose its port.
    auto: bool = False  # Whether the rendezvous chooses the rank, in place of this one.
    # Where "rank", "world size" and "address" came from.
    origins: Mapping[str, str] = field(default_factory=dict, compare=False)
    advice: str = field(default="", compare=False)  # For the message of a join that fails.


_WAYS_TO_GIVE = (
    "the rank (rank=, AIOCOLL_RANK or RANK)",
    "the world size (world_size=, AIOCOLL_WORLD_SIZE or WORLD_SIZE)",
    "the address (address=, AIOCOLL_ADDRESS, or MASTER_ADDR and MASTER_PORT)",
)


def token_in(environ: Environ) -> str | None:
    return text(environ, "AIOCOLL_TOKEN") or None


def discover(
    rank: int | None = None,
    world_size: int | None = None,
    address: str | Address | SharedStore | None = None,
    token: str | None = None,
) -> Placement:
    """Fill in what the arguments leave out. With nothing to go on, the group has one rank."""
    environ = os.environ
    if token is not None and not isinstance(token, str):
        raise TypeError(f"token must be a str, not {type(token).__name__}")
    token = (token or "").strip() or token_in(environ)
    backend = text(environ, "AIOCOLL_BACKEND").lower() or None

    found_rank = None if rank is None else (integer(rank, "rank"), "rank=")
    found_size = None if world_size is None else (integer(world_size, "world_size"), "world_size=")
    meeting: Meeting | None = None
    if address is not None:
        parsed = address if isinstance(address, Address | SharedStore) else parse_address(address)
        meeting = parsed, "address="
    # A caller that asks for a group of one means it, whatever launched the process.
    if world_size != 1:
        found_rank, found_size = _numbering(found_rank, found_size, environ)
    _check_ranges(found_rank, found_size)
    alone = found_size is not None and found_size[0] == 1
    if not alone:
        meeting = meeting or _meeting(environ, token)

    found = (found_rank, found_size, meeting)
    if any(found) and not all(found) and not alone:
        given = " and ".join(each[1] for each in found if each)
        ways = zip(_WAYS_TO_GIVE, found, strict=True)
        missing = " and ".join(way for way, each in ways if not each)
        raise RendezvousError(
            f"cannot join with only {given}: missing {missing}. Give all three, or pass "
            "world_size=1 for a group of one"
        )
    if world_size != 1 and (alone or not found_size):
        check_alone(environ, found_size)
    where = meeting[0] if meeting else None
    derived = where if isinstance(where, DerivedAddress) else None
    where = derived.address if derived else where
    parts = zip(("rank", "world size", "address"), found, strict=True)
    origins = {part: each[1] for part, each in parts if each}
    return Placement(
        found_rank[0] if found_rank else 0,
        found_size[0] if found_size else 1,
        where if isinstance(where, Address) else None,
        token,
        backend,
        where if isinstance(where, SharedStore) and not alone else None,
        derived,
        origins=origins,
        advice=_advice(origins, derived, environ),
    )


def discover_address(address: str | None, token: str | None) -> Placement:
    """For a process that has no rank yet, and needs only to know where to ask for one."""
    alone = discover(0, 1, address, token)
    if alone.address is not None:
        return alone
    found = _meeting(os.environ, alone.token)
    if found is None:
        raise RendezvousError(f"cannot join a running group without {_WAYS_TO_GIVE[2]}")
    if isinstance(found[0], SharedStore):
        raise RendezvousError(
            f"cannot join a running group through {found[1]}, which keeps no address or token. "
            "Give the group and this process address= or AIOCOLL_ADDRESS"
        )
    where = found[0]
    return replace(alone, address=where.address if isinstance(where, DerivedAddress) else where)


def discover_auto(world_size: int | None, address: str | None, token: str | None) -> Placement:
    """For ``rank="auto"``. A launcher's variables describe the workers' parent, so none counts."""
    if world_size is None:
        raise ValueError('rank="auto" needs world_size=, the number of processes that will join')
    size = check_count(world_size, "world_size")
    place = discover(0, 1, address, token)
    where = place.address
    if where is None and (found := OWN.meeting(os.environ, bool(place.token))):
        where = found[0] if isinstance(found[0], Address) else None
    if where is None and size > 1:
        raise RendezvousError('cannot join with rank="auto" without address= or AIOCOLL_ADDRESS')
    return replace(place, world_size=size, address=where, auto=where is not None)


async def meet(
    spec: JoinSpec, offer: bytes, way: SharedStore | DerivedAddress | None, advice: str
) -> ControlChannel:
    """Join, and add ``advice`` to the message of a failure."""
    try:
        if isinstance(way, DerivedAddress):
            return await join_derived(spec, offer, way)
        if way is None:
            return await join_channel(spec, offer)
        async with introduced(spec, way) as complete:
            return await join_channel(complete, offer)
    except RendezvousError as error:
        if advice:
            error.args = (f"{error}. {advice}",)
        raise


def _numbering(
    rank: Found[int] | None, size: Found[int] | None, environ: Environ
) -> tuple[Found[int] | None, Found[int] | None]:
    """Arguments may overrule a launcher, but two sources that each give a half must agree."""
    rank_given, size_given = rank is not None, size is not None
    remaining = sources(environ)
    while not (rank and size) and (source := next(remaining, None)):
        its_rank = None if rank_given else source.rank()
        its_size = None if size_given else source.world_size()
        for ours, its in (rank, its_rank), (size, its_size):
            if ours and its and ours[0] != its[0]:
                raise RendezvousError(
                    f"{ours[1]} is {ours[0]} but {its[1]} is {its[0]}. Unset {ours[1]}, or give "
                    "both the rank and the world size in the same way"
                )
        rank, size = rank or its_rank, size or its_size
    if not (rank or size) and slurm.in_script(environ):
        return (0, "a Slurm job with no srun"), (1, "a Slurm job with no srun")
    return rank, size


def _meeting(environ: Environ, token: str | None) -> Meeting | None:
    return next(filter(None, (source.meeting(bool(token)) for source in sources(environ))), None)


def _advice(origins: Mapping[str, str], derived: DerivedAddress | None, environ: Environ) -> str:
    """Names the variables behind a join whose address the user did not write."""
    if origins.get("address") in (None, "address=", "AIOCOLL_ADDRESS"):
        return ""
    sentences = ["It took " + "; ".join(f"the {part} from {it}" for part, it in origins.items())]
    if derived:
        ports = " or ".join(map(str, (derived.address.port, *derived.spare_ports)))
        sentences.append(f"That gives port {ports}. To meet elsewhere, set AIOCOLL_ADDRESS")
    # A PyTorchJob multiplies WORLD_SIZE by this, though its RANK counts pods.
    each = text(environ, "PET_NPROC_PER_NODE")
    if each.isdecimal() and int(each) > 1 and not text(environ, "LOCAL_RANK"):
        sentences.append(f"PET_NPROC_PER_NODE is {each}, so each pod should run torchrun")
    return ". ".join(sentences)


def _check_ranges(rank: Found[int] | None, size: Found[int] | None) -> None:
    limit = check_count(size[0], size[1].rstrip("=")) if size else MAX_RANKS
    if rank and not 0 <= rank[0] < limit:
        because = f", since {size[1].rstrip('=')} is {limit}" if size else ""
        raise ValueError(
            f"{rank[1].rstrip('=')} must be from 0 to {limit - 1}{because}, not {rank[0]}"
        )
