"""Finds the backends that are installed, through entry points, and loads them."""

import functools
import inspect
import itertools
import pkgutil
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from aiocoll._core.errors import BackendUnavailableError
from aiocoll._core.libcuda import load_libcuda
from aiocoll.backend import API_VERSION, Backend, Call, SharedMemoryBackend, StreamBackend

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

Plugin: TypeAlias = type[Backend] | type[SharedMemoryBackend] | type[StreamBackend]

AUTO = "auto"
SHM = "shm"
# What serves a group of one where no plugin can run.
SOLO = "solo"
_GROUP = "aiocoll.backends"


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
        plugin, reason = examine(name)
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


def installed_names() -> list[str]:
    return sorted(_entry_points())


def source_of(name: str) -> str:
    """The distribution that a backend which can run comes from."""
    (source,) = _entry_points()[name].values()
    return source


def installed_name(name: str) -> str:
    """How the installed backend spells a name, in which ``-``, ``_`` and ``.`` are alike."""
    if name == AUTO or name in _entry_points():
        return name
    alike = (each for each in _entry_points(rescan=True) if _normal(each) == _normal(name))
    return min(alike, key=lambda each: (each != name, each), default=name)


def _import(name: str) -> Any:
    (target,) = _entry_points()[name]
    return pkgutil.resolve_name(re.sub(r"\s*(:)\s*|\s*\[.*", r"\1", target))  # Less any extras.


def examine(name: str, *, probe_gpu: bool = True) -> tuple[Plugin | None, str | None]:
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


def require(name: str) -> Plugin:
    if name not in (installed := _entry_points()):
        raise BackendUnavailableError(
            f"there is no backend {name!r}. Installed: {', '.join(sorted(installed))}"
        )
    plugin, reason = examine(name)
    if plugin is None or reason is not None:
        raise BackendUnavailableError(f"backend {name!r} cannot run here: {reason}")
    return plugin


def load(name: str) -> Plugin:
    if name == SOLO and name not in _entry_points():
        return SoloBackend
    plugin: Plugin = _import(name)
    return plugin
