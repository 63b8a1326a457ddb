"""What each rank offers of backends, and the one that a whole group can use."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence

import msgspec

from aiocoll import _native
from aiocoll._backends.discovery import (
    AUTO,
    SOLO,
    Plugin,
    examine,
    installed_name,
    installed_names,
    needs_gpu,
    require,
    source_of,
)
from aiocoll._backends.privacy import find_public
from aiocoll._core.errors import BackendError, BackendUnavailableError, RendezvousError, name_ranks
from aiocoll.backend import SharedMemoryBackend

_log = logging.getLogger("aiocoll")

_MAX_REASON = 500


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
    wanted: str, check: bool, for_cuda: str | None, *, has_device: bool = False
) -> Offer:
    """Look at this process's backends, or only at those that are wanted.

    With no ``for_cuda``, the name in ``wanted`` stands for every kind of array that it can serve.
    """
    wanted, for_cuda = installed_name(wanted), for_cuda and installed_name(for_cuda)
    if for_cuda is None:
        for_cuda = wanted
        if wanted != AUTO and needs_gpu(require(wanted)):
            wanted = AUTO
    elif for_cuda != AUTO and not _moves_cuda(require(for_cuda)):
        if wanted not in (AUTO, for_cuda):
            raise BackendUnavailableError(
                f"backend {for_cuda!r} moves CUDA arrays only by way of host memory, so it has to "
                f"serve 'cpu' too, in place of {wanted!r}"
            )
        wanted = for_cuda
    _choose_simd()
    offer = Offer(wanted, check, {}, for_cuda, has_device, bypass=_bypass())
    if wanted != AUTO:
        plugin = require(wanted)
        if needs_gpu(plugin) or "cpu" not in plugin.devices:
            raise BackendUnavailableError(
                f"backend {wanted!r} cannot run here: it does not move host memory"
            )
        offer.backends[wanted] = _usable(wanted, plugin)
        return offer
    for name in installed_names():
        found, reason = examine(name, probe_gpu=has_device and for_cuda in (AUTO, name))
        if reason is None and found and ("cpu" in found.devices or needs_gpu(found)):
            offer.backends[name] = _usable(name, found, through_gpu=needs_gpu(found))
        else:
            offer.backends[name] = (reason or "it does not move host memory")[:_MAX_REASON]
    return offer


def make_cuda_offer(wanted: str) -> Offer:
    """Look at the backends that take CUDA memory as it is."""
    offer = Offer(wanted, True, {})
    for name in installed_names():
        if wanted in (AUTO, name):
            plugin, reason = examine(name)
            if reason is None and plugin and _moves_cuda(plugin):
                offer.backends[name] = _usable(name, plugin)
            else:
                offer.backends[name] = (reason or "it does not move CUDA memory")[:_MAX_REASON]
    return offer


def _moves_cuda(plugin: Plugin) -> bool:
    return "cuda" in plugin.devices and not issubclass(plugin, SharedMemoryBackend)


def _usable(name: str, plugin: Plugin, *, through_gpu: bool = False) -> _Usable:
    in_the_clear = bool(plugin.crosses_hosts and not plugin.encrypts)
    return _Usable(
        int(plugin.priority), bool(plugin.crosses_hosts), in_the_clear, source_of(name), through_gpu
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
    alone = solo and len(encoded) == 1 and SOLO not in failed
    if suitable and not (alone and min(suitable)[0]):
        return min(suitable)[-1]
    if alone:
        return SOLO
    heading = f"group {group!r}: there is no backend that every rank can use."
    message = "\n".join([heading, *obstacles])
    if failed:
        raise BackendError(message) from next(iter(failed.values()))
    raise BackendUnavailableError(message)
