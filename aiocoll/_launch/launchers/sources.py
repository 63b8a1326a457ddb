"""Decides which launchers to believe, where one was started inside another."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiocoll._core.errors import RendezvousError
from aiocoll._launch.launchers.ancestors import age
from aiocoll._launch.launchers.known import OWN, PLAIN, TORCHRUN, Launcher, Meeting, present
from aiocoll._launch.launchers.store import SharedStore
from aiocoll._launch.launchers.variables import Environ, Found, parse_integer, read, require, text


@dataclass(frozen=True)
class Source:
    """Something that may know this process's rank, world size or rendezvous.

    Each part is asked for only while unknown. ``meeting`` is told if there is a token.
    """

    rank: Callable[[], Found[int] | None] = lambda: None
    world_size: Callable[[], Found[int] | None] = lambda: None
    meeting: Callable[[bool], Meeting | None] = lambda _: None


def sources(environ: Environ) -> Iterator[Source]:
    """What to believe, best first, without the variables that an outer launcher left behind."""
    launchers, dist = _launchers(environ), _torch_distributed()
    for index, launcher in enumerate(launchers):
        inherited = any(_overrules(environ, inner, launcher) for inner in launchers[index + 1 :])
        if launcher is OWN and dist and dist.get_world_size() > 1:
            inherited = inherited or _numbers(environ, OWN) == (0, 1)
        if not inherited:
            yield _source(environ, launcher)
            # Only one of these counts: under mpirun, Slurm's variables describe mpirun's daemons.
            if launcher not in (OWN, TORCHRUN, PLAIN):
                return
        elif launcher.address and age(environ, launcher.address) < _age(environ, launcher):
            yield Source(meeting=partial(launcher.meeting, environ))
        if launcher is OWN and dist:
            yield _torch(dist, environ)


def check_alone(environ: Environ, size: Found[int] | None) -> None:
    """Refuse a group of one in a larger job, unless a launcher inside that job asked for it."""
    launchers = _launchers(environ)
    # Scripts default RANK and WORLD_SIZE to a group of one, so those prove no such wish.
    asking = [it for it in launchers if it is not PLAIN and _numbers(environ, it)[1] == 1]
    signs = []
    for launcher in launchers:
        rank, world_size = _numbers(environ, launcher)
        if (world_size or 1) > 1:
            signs.append((launcher.world_size, _variables(launcher), ""))
        elif rank and not launcher.world_size:
            signs.append((launcher.rank, _variables(launcher), ""))
    # Kubeflow sets this for torchrun, as a number or as MIN:MAX.
    if text(environ, "PET_NNODES").rpartition(":")[2] not in ("", "1"):
        signs.append(("PET_NNODES", ("PET_NNODES",), "Start the script with torchrun. "))
    for sign, variables, remedy in signs:
        if not any(_age(environ, inner) < age(environ, variables) for inner in asking):
            why = f"{size[1]} is 1" if size else "nothing gives this process a rank"
            raise RendezvousError(
                f"{why}, but {sign} is {text(environ, sign)}, so each process of the job would "
                "form a group of its own. "
                + (remedy or "Remove the rank and world size that are not this job's. ")
                + "If groups of one are meant, pass world_size=1"
            )


def _launchers(environ: Environ) -> list[Launcher]:
    """Leaves out a bare rank that only repeats a whole set, as PMIX_RANK does under mpirun."""
    found = present(environ)

    def repeats(bare: Launcher) -> bool:
        return any(
            text(environ, whole.world_size)
            and text(environ, whole.rank) == text(environ, bare.rank)
            and _age(environ, whole) <= _age(environ, bare)
            for whole in found
        )

    return [launcher for launcher in found if launcher.world_size or not repeats(launcher)]


def _overrules(environ: Environ, inner: Launcher, outer: Launcher) -> bool:
    """Whether it is certain that ``inner`` started several processes from inside ``outer``."""
    (inner_rank, inner_size), (rank, size) = _numbers(environ, inner), _numbers(environ, outer)
    if inner_rank is None or inner_size == 1 or rank is None or size is None:
        return False
    # A script may set ranks for some library. Only a launcher's own variables outweigh a real job.
    certain = size == 1 or any(text(environ, variable) for variable in inner.job)
    return certain and _age(environ, inner) < _age(environ, outer)


def _variables(launcher: Launcher) -> tuple[str, ...]:
    return tuple(filter(None, (launcher.rank, launcher.world_size, *launcher.job)))


def _age(environ: Environ, launcher: Launcher) -> int:
    return age(environ, _variables(launcher))


def _numbers(environ: Environ, launcher: Launcher) -> tuple[int | None, int | None]:
    """A bad value counts as none here. It is an error only in a source that is believed."""
    rank, size = text(environ, launcher.rank), text(environ, launcher.world_size)
    return int(rank) if rank.isdecimal() else None, int(size) if size.isdecimal() else None


def _source(environ: Environ, launcher: Launcher) -> Source:
    meeting = partial(launcher.meeting, environ)
    if launcher.address or not launcher.world_size:
        return Source(
            partial(read, environ, launcher.rank, parse_integer),
            partial(read, environ, launcher.world_size, parse_integer),
            meeting,
        )
    sign = next(variable for variable in _variables(launcher) if text(environ, variable))
    rank = require(environ, launcher.rank, parse_integer, sign)
    return _whole(rank, require(environ, launcher.world_size, parse_integer, sign), meeting)


def _whole(rank: Found[int], size: Found[int], meeting: Callable[[bool], Meeting | None]) -> Source:
    # A job of one process has nobody to meet, whatever other processes that one starts.
    return Source(
        lambda: rank, lambda: size, lambda has_token: meeting(has_token) if size[0] > 1 else None
    )


def _torch_distributed() -> Any:
    dist: Any = sys.modules.get("torch.distributed")
    # The name is missing from a build without it, and while another thread is importing it.
    return dist if hasattr(dist, "is_initialized") and dist.is_initialized() else None


def _torch(dist: Any, environ: Environ) -> Source:
    origin = "torch.distributed"
    rank, size = (dist.get_rank(), f"{origin}'s rank"), (dist.get_world_size(), f"{origin}'s size")
    if dist.get_backend() == "mpi":  # Its store is a placeholder, so mpirun's variables must do.
        return Source(lambda: rank, lambda: size)
    store = dist.distributed_c10d._get_default_store()
    shared = SharedStore(lambda _: store, "aiocoll", text(environ, "MASTER_ADDR"))
    return _whole(rank, size, lambda _: (shared, f"{origin}'s store"))
