"""Counts the cores that processes may use, by their affinity and their cgroups' CPU quotas."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

_PROCESS = Path("/proc/self")


class _Allowance(msgspec.Struct):
    cores: set[int]
    quotas: dict[str, float]  # In cores, for each cgroup that limits the process.


def count_cores(exchange: Callable[[bytes], list[bytes]] = lambda own: [own]) -> int:
    """The cores of this process, or of all processes of this host that meet in ``exchange``."""
    own = _Allowance(set(range(os.cpu_count() or 1)), {})
    with suppress(AttributeError, OSError):  # Only Linux has these.
        own.cores = os.sched_getaffinity(0)
        own.quotas = _quotas(_PROCESS, os.fsdecode((_PROCESS / "cgroup").read_bytes()))
    distinct = set(exchange(msgspec.json.encode(own)))
    shares = [msgspec.json.decode(each, type=_Allowance) for each in distinct]
    limits: list[float] = [len({core for share in shares for core in share.cores})]
    quotas = [share.quotas for share in shares]
    limits += [quota for key, quota in own.quotas.items() if all(key in each for each in quotas)]
    if all(quotas):  # Processes in separate containers each bring a quota of their own.
        tightest = {min((quota, key) for key, quota in each.items()) for each in quotas}
        limits.append(sum(quota for quota, _ in tightest))
    return math.ceil(min(limits))


@functools.lru_cache(maxsize=1)  # Reading them takes milliseconds, which every join would pay.
def _quotas(process: Path, membership: str) -> dict[str, float]:
    quotas = {}
    with suppress(OSError, ValueError):
        for folder in _cgroups(process, membership):
            # No limit is "max" in version 2, and -1 in version 1.
            for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
                with suppress(OSError, ValueError):
                    words = " ".join((folder / name).read_text() for name in names).split()
                    quota, period = map(int, words)
                    if quota > 0 and period > 0:
                        # Not the path, which is the same in every container.
                        quotas[str(folder.stat().st_ino)] = quota / period
    return quotas


def _cgroups(process: Path, membership: str) -> Iterator[Path]:
    """The folders of this process's CPU cgroups, and of their ancestors as far as are mounted."""
    paths = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        mount, _, filesystem = line.partition(" - ")
        if (own := paths.get(filesystem.partition(" ")[0])) is None:
            continue
        root, point = (Path(_unescape(field)) for field in mount.split()[3:5])
        below = own.relative_to(root) if own.is_relative_to(root) else Path()
        yield from (point / each for each in (below, *below.parents))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
