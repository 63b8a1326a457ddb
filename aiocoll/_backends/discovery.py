"""Finds backends through entry points, and picks the one that a whole group can use."""

import functools
import inspect
import itertools
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec

from aiocoll import _native
from aiocoll._backends.privacy import find_public
from aiocoll._core.errors import BackendError, BackendUnavailableError, RendezvousError, name_ranks
from aiocoll._core.libcuda import load_libcuda
from aiocoll.backend import API_VERSION, Backend, Call, SharedMemoryBackend, StreamBackend

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

Plugin: TypeAlias = type[Backend] | type[SharedMemoryBackend] | type[StreamBackend]

_log = logging.getLogger("aiocoll")

AUTO = "auto"
SHM = "shm"
# What serves a group of one where no plugin can run.
_SOLO = "solo"
_GROUP = "aiocoll.backends"
_MAX_REASON = 500


@dataclass(frozen=True)
class BackendInfo:
    """Whether a backend can run in this process, and if not, why."""

    available: bool
    """Whether it can run here."""
    reason: str | None
    """Why it cannot, or None if it can."""
    devices: tuple[str, ...]
    """The device types whose arrays it moves: ``"cpu"``, ``"cuda"`` or both."""


class SoloBackend(Backend):
    """The backend of a group that needs no engine: a lone rank's calls are local copies."""

    api_version = 1

    def start(self, call: Call) -> None:
        raise ValueError(f"there is no engine for a {call.kind}")

    def close(self) -> None:
        """It holds nothing."""


def backends() -> dict[str, BackendInfo]:
    """Describe every installed backend, by name."""
    found = {}
    for name in sorted(_entry_points(rescan=True)):
        plugin, reason = _inspect(name)
        found[name] = BackendInfo(reason is None, reason, tuple(plugin.devices) if plugin else ())
    return found


# For each name: what its entry points refer to, and the distribution that each comes from.
_Installed: TypeAlias = Mapping[str, Mapping[str, str]]


def _normal(name: str) -> str:
    """The form in which package names are compared: ``My_Plug`` is ``my-plug``."""
    return re.sub(r"[-_.]+", "-", name).lower()


def _packages(entry: str) -> list[tuple[str, "Traversable"]]:
    """The distributions in one entry of ``sys.path`` and their metadata, highest version first."""
    root: Traversable = Path(entry)
    found = []
    with suppress(Exception):  # An entry may be missing, unreadable, or a file of any kind.
        if root.is_file():
            import zipfile

            root = zipfile.Path(entry)
        for folder in root.iterdir():
            if folder.name.lower().endswith(("dist-info", "egg-info")):
                stem = folder.name.rpartition(".")[0] or root.name  # An egg has EGG-INFO.
                name = re.sub(r"-\d.*", "", stem)
                version = list(map(int, re.findall(r"\d+", stem[len(name) :])))
                found.append((version, name, folder))
    return [each[1:] for each in sorted(found, key=lambda each: each[:2], reverse=True)]


@functools.lru_cache(maxsize=1)
def _scan(path: tuple[str, ...]) -> _Installed:
    """Read the entry points. importlib.metadata would slow every start, with its imports alone."""
    installed: dict[str, dict[str, str]] = {}
    seen = set()
    for source, folder in itertools.chain.from_iterable(map(_packages, path)):
        with suppress(OSError, KeyError, ValueError):  # A damaged package hides no other.
            text = (folder / "entry_points.txt").read_text(encoding="utf-8")
            if _normal(source) in seen:  # An earlier entry of the path, or a later version, wins.
                continue
            seen.add(_normal(source))
            section = ""
            for line in map(str.strip, text.splitlines() if _GROUP in text else ()):
                name, _, target = map(str.strip, line.partition("="))
                if line.startswith("["):
                    section = line
                elif section == f"[{_GROUP}]" and target and not line.startswith(("#", ";")):
                    installed.setdefault(name.lower(), {}).setdefault(target, source)
    return installed


def _entry_points(rescan: bool = False) -> _Installed:
    if rescan:
        _scan.cache_clear()
    return _scan(tuple(map(str, sys.path)))


def installed_name(name: str) -> str:
    """How the installed backend spells a name, in which ``-``, ``_`` and ``.`` are alike."""
    if name == AUTO or name in _entry_points():
        return name
    alike = (each for each in _entry_points(rescan=True) if _normal(each) == _normal(name))
    return min(alike, key=lambda each: (each != name, each), default=name)


def _import(name: str) -> Any:
    (target,) = _entry_points()[name]
    return pkgutil.resolve_name(re.sub(r"\s*(:)\s*|\s*\[.*", r"\1", target))  # Less any extras.


def _inspect(name: str, *, probe_gpu: bool = True) -> tuple[Plugin | None, str | None]:
    """Load a plugin, and say what keeps it from running. Nothing that it does gets further."""
    if len(rivals := _entry_points()[name]) > 1:
        # Which comes first is chance, so ranks could run different code under one name.
        listed = " and ".join(sorted(f"{source} ({target})" for target, source in rivals.items()))
        return None, f"the name is claimed by {listed}. Keep one, and uninstall the rest"
    try:
        plugin = _import(name)
        if flaw := _flaw(plugin):
            return None, flaw
        if needs_gpu(plugin) and not probe_gpu:
            return plugin, "it moves host arrays only if every rank joins with device="
        reason = (needs_gpu(plugin) and _driver_trouble()) or plugin.unavailable()
        return plugin, None if reason is None else one_line(str(reason))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return None, one_line(f"it failed to load: {type(error).__name__}: {error}")


def needs_gpu(plugin: Plugin) -> bool:
    return issubclass(plugin, StreamBackend) or set(plugin.devices) == {"cuda"}


def _driver_trouble() -> str | None:
    try:
        load_libcuda()
    except OSError as error:
        return str(error)
    return None


def _flaw(plugin: Any) -> str | None:
    version = getattr(plugin, "api_version", None)
    if version is not None and version != API_VERSION:
        return f"it is written for plugin API {version!r}, and this is {API_VERSION}"
    if not isinstance(plugin, type) or not issubclass(
        plugin, Backend | SharedMemoryBackend | StreamBackend
    ):
        return "its entry point does not name a class derived from Backend"
    if version is None:
        return f"it declares no api_version. This is plugin API {API_VERSION}"
    if inspect.isabstract(plugin):
        return f"it lacks {', '.join(sorted(plugin.__abstractmethods__))}"
    if abs(int(plugin.priority)) >= 2**63:
        return "its priority does not fit in 64 bits"
    if isinstance(plugin.devices, str) or not all(isinstance(it, str) for it in plugin.devices):
        return f"its devices must be a collection of names, not {plugin.devices!r}"
    return None


def one_line(text: str) -> str:
    """Make a plugin's words fit to print in a table, and to send."""
    return " ".join(text.encode(errors="backslashreplace").decode().split())


class _Usable(msgspec.Struct, array_like=True):
    """A backend that can run on a rank, and the distribution that it comes from."""

    priority: int
    crosses_hosts: bool
    in_the_clear: bool
    source: str
    through_gpu: bool = False
    """Host arrays would have to go by way of the GPU, which is the last resort."""


class Offer(msgspec.Struct, array_like=True):
    """What a rank asks for, and what it has: each backend, or why not."""

    wanted: str
    check: bool
    backends: dict[str, _Usable | str]
    wanted_for_cuda: str = AUTO
    has_device: bool = False
    shares_memory: bool = sys.platform == "linux"
    bypass: bool = True

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


_offers = msgspec.msgpack.Decoder(Offer)


def make_offer(
    wanted: str, check: bool, for_cuda: str | None = None, *, has_device: bool = False
) -> Offer:
    """Look at this process's backends, or only at those that are wanted.

    With no ``for_cuda``, the name in ``wanted`` stands for every kind of array that it can serve.
    """
    wanted, for_cuda = installed_name(wanted), for_cuda and installed_name(for_cuda)
    if for_cuda is None:
        for_cuda = wanted
        if wanted != AUTO and needs_gpu(_require(wanted)):
            wanted = AUTO
    elif for_cuda != AUTO and not _moves_cuda(_require(for_cuda)):
        if wanted not in (AUTO, for_cuda):
            raise BackendUnavailableError(
                f"backend {for_cuda!r} moves CUDA arrays only by way of host memory, so it has to "
                f"serve 'cpu' too, in place of {wanted!r}"
            )
        wanted = for_cuda
    _choose_simd()
    offer = Offer(wanted, check, {}, for_cuda, has_device, bypass=_bypass())
    if wanted != AUTO:
        plugin = _require(wanted)
        if needs_gpu(plugin) or "cpu" not in plugin.devices:
            raise BackendUnavailableError(
                f"backend {wanted!r} cannot run here: it does not move host memory"
            )
        offer.backends[wanted] = _usable(wanted, plugin)
        return offer
    for name in sorted(_entry_points()):
        found, reason = _inspect(name, probe_gpu=has_device and for_cuda in (AUTO, name))
        if reason is None and found and ("cpu" in found.devices or needs_gpu(found)):
            offer.backends[name] = _usable(name, found, through_gpu=needs_gpu(found))
        else:
            offer.backends[name] = (reason or "it does not move host memory")[:_MAX_REASON]
    return offer


def make_cuda_offer(wanted: str) -> Offer:
    """Look at the backends that take CUDA memory as it is."""
    offer = Offer(wanted, True, {})
    for name in _entry_points():
        if wanted in (AUTO, name):
            plugin, reason = _inspect(name)
            if reason is None and plugin and _moves_cuda(plugin):
                offer.backends[name] = _usable(name, plugin)
            else:
                offer.backends[name] = (reason or "it does not move CUDA memory")[:_MAX_REASON]
    return offer


def _require(name: str) -> Plugin:
    if name not in (installed := _entry_points()):
        raise BackendUnavailableError(
            f"there is no backend {name!r}. Installed: {', '.join(sorted(installed))}"
        )
    plugin, reason = _inspect(name)
    if plugin is None or reason is not None:
        raise BackendUnavailableError(f"backend {name!r} cannot run here: {reason}")
    return plugin


def _moves_cuda(plugin: Plugin) -> bool:
    return "cuda" in plugin.devices and not issubclass(plugin, SharedMemoryBackend)


def _usable(name: str, plugin: Plugin, *, through_gpu: bool = False) -> _Usable:
    (source,) = _entry_points()[name].values()
    in_the_clear = bool(plugin.crosses_hosts and not plugin.encrypts)
    return _Usable(
        int(plugin.priority), bool(plugin.crosses_hosts), in_the_clear, source, through_gpu
    )


def _choose_simd() -> None:
    wanted = os.environ.get("AIOCOLL_SHM_SIMD", "").strip().lower()
    if _native.select_simd(wanted or None) is None:
        raise BackendUnavailableError(
            f"AIOCOLL_SHM_SIMD={wanted} is not avx512, avx2 or portable, or this CPU lacks it"
        )


def _bypass() -> bool:
    text = os.environ.get("AIOCOLL_BYPASS", "").strip() or "1"
    if text not in ("0", "1"):
        raise ValueError(f"AIOCOLL_BYPASS must be 0 or 1, not {text!r}")
    return text == "1"


def distinct(encoded: Sequence[bytes]) -> dict[bytes, Offer]:
    """The ranks' offers, of which most are the same."""
    return {each: _offers.decode(each) for each in set(encoded)}


def all_share_memory(encoded: Sequence[bytes]) -> bool:
    return all(offer.shares_memory for offer in distinct(encoded).values())


def sends_in_the_clear(name: str, encoded: Sequence[bytes]) -> bool:
    """Whether a backend would, on any rank."""
    entries = (offer.backends.get(name) for offer in distinct(encoded).values())
    return any(isinstance(entry, _Usable) and entry.in_the_clear for entry in entries)


def wanted_for_cuda(group: str, encoded: Sequence[bytes]) -> str:
    # Where the host backends differ too, that is the plainer thing to say.
    _agreed(group, encoded, "wanted")
    return next(iter(_agreed(group, encoded, "wanted_for_cuda")), AUTO)


def _agreed(group: str, encoded: Sequence[bytes], wish: str) -> list[str]:
    """The one name that ranks ask for in that field of their offers, if any does."""
    wishes = {each: getattr(offer, wish) for each, offer in distinct(encoded).items()}
    wanted = sorted(set(wishes.values()) - {AUTO})
    if len(wanted) > 1:
        names = [wishes[each] for each in encoded]
        asked = (
            f"{name_ranks(rank for rank, each in enumerate(names) if each == name)} for {name!r}"
            for name in wanted
        )
        raise BackendUnavailableError(
            f"group {group!r}: ranks ask for different backends: {'; '.join(asked)}. All must agree"
        )
    return wanted


def choose(
    group: str,
    encoded: Sequence[bytes],
    hosts: Sequence[bytes],
    failed: Mapping[str, BackendError],
    *,
    ips: Sequence[str] = (),
    solo: bool = True,
) -> str:
    """Every rank works out the same name, passing over those that have ``failed`` to open.

    Unless all of ``ips`` are private, a backend that sends in the clear has to be asked for.
    """
    offers = distinct(encoded)

    def ranks_with(some: Sequence[bytes]) -> str:
        return name_ranks(rank for rank, each in enumerate(encoded) if each in some)

    unchecked = [each for each, offer in offers.items() if not offer.check]
    if 0 < len(unchecked) < len(offers):
        raise RendezvousError(
            f"group {group!r}: only {ranks_with(unchecked)} passed check=False. All must agree"
        )
    wanted = _agreed(group, encoded, "wanted")
    if wanted and wanted[0] in failed:
        raise failed[wanted[0]]

    host_count = len(set(hosts))
    public = None if wanted or len(encoded) == 1 else find_public(ips)
    exposure = f"it sends in the clear, and {public} is not a private address"
    suitable, exposed, obstacles = [], [], []
    for name in wanted or sorted({name for offer in offers.values() for name in offer.backends}):
        found = {each: offer.backends.get(name) for each, offer in offers.items()}
        usable = [entry for entry in found.values() if isinstance(entry, _Usable)]
        if name in failed:
            obstacles.append(f"  {str(failed[name]).removeprefix(f'group {group!r}: ')}")
        elif host_count > 1 and not all(entry.crosses_hosts for entry in usable):
            apart = name_ranks(rank for rank, host in enumerate(hosts) if host != hosts[0])
            obstacles.append(
                f"  {name}: it needs one host, and there are {host_count}: "
                f"{apart} cannot share memory with rank 0"
            )
        elif len(usable) == len(found):
            through_gpu = any(entry.through_gpu for entry in usable)
            merit = (through_gpu, -min(entry.priority for entry in usable), name)
            if public and any(entry.in_the_clear for entry in usable):
                exposed.append(merit)
                obstacles.append(f"  {name}: {exposure}")
            else:
                suitable.append(merit)
        else:
            sources = [f". Install {entry.source} there" for entry in usable]
            absent = f"it is not installed{min(sources, default='')}"
            reasons = {each: absent if entry is None else entry for each, entry in found.items()}
            for reason in sorted({entry for entry in reasons.values() if isinstance(entry, str)}):
                lacking = ranks_with([each for each in reasons if reasons[each] == reason])
                obstacles.append(f"  {name}, on {lacking}: {reason}")
    if exposed and not failed and (best := min(suitable + exposed)) in exposed:
        advice = "To use it anyway, name it with backend= or AIOCOLL_BACKEND"
        _log.warning("group %r passes over backend %r: %s. %s", group, best[-1], exposure, advice)
    alone = solo and len(encoded) == 1 and _SOLO not in failed
    if suitable and not (alone and min(suitable)[0]):
        return min(suitable)[-1]
    if alone:
        return _SOLO
    heading = f"group {group!r}: there is no backend that every rank can use."
    message = "\n".join([heading, *obstacles])
    if failed:
        raise BackendError(message) from next(iter(failed.values()))
    raise BackendUnavailableError(message)


def load(name: str) -> Plugin:
    if name == _SOLO and name not in _entry_points():
        return SoloBackend
    plugin: Plugin = _import(name)
    return plugin
