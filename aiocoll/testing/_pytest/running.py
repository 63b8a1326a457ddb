"""Sends a test or a distributed fixture to its ranks, from pytest's own process."""

import inspect
import math
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from aiocoll._api.joining import join
from aiocoll._core.validation import check_count, check_seconds
from aiocoll._launch.processes.pickling import pack, unpack
from aiocoll._launch.processes.pool import Pool
from aiocoll._launch.processes.start import private_meeting, rank_variables
from aiocoll.testing._pytest.importing import Surroundings
from aiocoll.testing._pytest.rank import Argument, RankCall, run_rank
from aiocoll.testing._pytest.verdict import judge

_POOL = pytest.StashKey[Pool]()
_DEFAULT_SECONDS = 120.0
# How long the others may go on once a rank has failed or skipped.
_GRACE_SECONDS = 3.0
# Gathering the stacks must end before pytest-timeout does.
_STACKS_SECONDS = 5.0
_TIED_TO_PYTEST = (
    pytest.CaptureFixture,
    pytest.Config,
    pytest.FixtureRequest,
    pytest.LogCaptureFixture,
    pytest.WarningsRecorder,
)


class Options:
    """The checked options of one marker or distributed fixture."""

    def __init__(self, world_size: object, given: Mapping[str, Any]) -> None:
        self.size, self.for_join = check_count(world_size, "the world size"), dict(given)
        self.join, self.env = self.for_join.pop("join", True), self.for_join.pop("env", True)
        timeout = self.for_join.pop("timeout", None)
        self.timeout = None if timeout is None else check_seconds(timeout, "timeout")
        known = inspect.signature(join).parameters.keys() - {"rank", "world_size", "address"}
        if unknown := sorted(self.for_join.keys() - known):
            choices = ", ".join(["join", "env", "timeout", *sorted(known)])
            raise TypeError(f"there is no option {unknown[0]!r}. Choose from {choices}")
        if (names := ", ".join(self.for_join)) and not self.join:
            raise TypeError(f"with join=False, pass {names} to your own aiocoll.join()")


def run_test(
    item: pytest.Function,
    sizes: Sequence[object],
    given: Mapping[str, Any],
    values: Mapping[str, object],
    groups: Collection[str],
) -> None:
    """``groups`` names the values that stand for the group."""
    __tracebackhide__ = True
    try:
        if len(sizes) != 1:
            raise TypeError("give one size or one list, as in world_size(2) or world_size([1, 2])")
        options, own = Options(sizes[0], given), getattr(item.instance, "__dict__", {})
        attributes = {name: pack(value, f"'self.{name}'") for name, value in own.items()}
        arguments = _arguments(values, groups, options)
    except (TypeError, ValueError) as error:
        raise pytest.fail.Exception(f"world_size: {error}", pytrace=False) from None
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    loop = item.funcargs.get("anyio_backend")
    _run(item, RankCall([*classes, item.originalname], attributes, arguments, loop), options)


def run_fixture(
    request: pytest.FixtureRequest,
    function: Callable[..., object],
    values: Mapping[str, object],
    groups: Collection[str],
    options: Options,
) -> list[Any]:
    __tracebackhide__ = True
    try:
        arguments = _arguments(values, groups, options)
        packed = pack(function, "Something that it refers to")
    except TypeError as error:
        message = f"distributed fixture {request.fixturename!r}: {error}"
        raise pytest.fail.Exception(message, pytrace=False) from None
    item, call = request._pyfuncitem, RankCall(packed, {}, arguments, values.get("anyio_backend"))
    # Only a test module may be out of the reach of an ordinary import.
    in_module = sys.modules.get(function.__module__) is getattr(item, "module", None)
    return [unpack(each, "The fixture's result") for each in _run(item, call, options, in_module)]


def _arguments(
    values: Mapping[str, object], groups: Collection[str], options: Options
) -> dict[str, Argument]:
    if groups and not options.join:
        raise TypeError(
            "with join=False there is no `group` fixture. RankCall aiocoll.join() yourself"
        )
    arguments: dict[str, Argument] = dict.fromkeys(groups, "group")
    for name, value in values.items():
        if isinstance(value, pytest.MonkeyPatch):
            arguments[name] = "monkeypatch"
        elif isinstance(value, _TIED_TO_PYTEST):
            raise TypeError(
                f"The value of {name!r} cannot be sent to another process: it works only in "
                "pytest's own. Use it in a fixture, and pass the test what it needs"
            )
        elif name not in groups:
            arguments[name] = pack(value, f"The value of {name!r}")
    return arguments


def _run(item: pytest.Item, call: RankCall, options: Options, in_module: bool = True) -> list[Any]:
    __tracebackhide__ = True
    config, pool, size = item.config, _pool(item.config), options.size
    meeting = private_meeting(pool.folder)
    token = meeting["AIOCOLL_TOKEN"] = options.for_join.get("token") or meeting["AIOCOLL_TOKEN"]
    if options.join:
        chosen = {"world_size": size, "address": meeting["AIOCOLL_ADDRESS"], "token": token}
        call = replace(call, for_join=options.for_join | chosen)
    backend = config.getoption("aiocoll_backend", None)
    common: dict[str, str | None] = {"AIOCOLL_BACKEND": backend} if backend else {}
    places = (meeting | rank_variables(rank, size) for rank in range(size))
    env = [common | (place if options.env else dict.fromkeys(place)) for place in places]
    module = item.getparent(pytest.Module)
    files = [*_conftests(item, call), *([module.path] if module and in_module else [])]
    surroundings = Surroundings(config, files)
    # Imports come first and apart, so that a limit means the same in a new process and a used one.
    for step, limit in (None, None), (call, options.timeout):
        function, timeout = partial(run_rank, surroundings, step), _timeout(config, limit)
        outcomes = pool.run(function, size, env=env, timeout=timeout, grace=_GRACE_SECONDS)
        judge(item, outcomes, timeout)
    return [each.value for each in outcomes]


def _pool(config: pytest.Config) -> Pool:
    if _POOL not in config.stash or config.stash[_POOL].processes.closed:
        config.stash[_POOL] = Pool(live=config.getoption("capture", "no") == "no")
        config.add_cleanup(config.stash[_POOL].close)  # type: ignore[arg-type]
    return config.stash[_POOL]


def _timeout(config: pytest.Config, limit: float | None) -> float:
    deadline = getattr(config.pluginmanager.get_plugin("aiocoll-timeout"), "deadline", None)
    if deadline is None:
        return _DEFAULT_SECONDS if limit is None else limit
    left = max(0.0, float(deadline) - time.monotonic())
    return min(left - min(_STACKS_SECONDS, left / 3), math.inf if limit is None else limit)


def _conftests(item: pytest.Item, call: RankCall) -> list[Path]:
    """Those that a pickle can refer to. `sys.path` may lead to none, or to another of that name."""
    sent = call.target, *call.attributes.values(), *call.arguments.values()
    if not any(isinstance(each, bytes) and b"conftest" in each for each in sent):
        return []
    modules = item.config.pluginmanager._getconftestmodules(item.path.parent)
    return [Path(str(each.__file__)) for each in modules if sys.modules.get(each.__name__) is each]
