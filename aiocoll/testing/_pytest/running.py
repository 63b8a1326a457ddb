"""Sends a test or a distributed fixture to its ranks, from pytest's own process."""

import math
import secrets
import sys
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from aiocoll._launch.processes.outcome import Outcome
from aiocoll._launch.processes.pickling import pack, unpack
from aiocoll._launch.processes.pool import Pool
from aiocoll._launch.processes.start import rank_variables
from aiocoll.testing._pytest.messages import Local, NamedTest, Request, Surroundings
from aiocoll.testing._pytest.options import Options, parse_options
from aiocoll.testing._pytest.rank import run_rank
from aiocoll.testing._pytest.verdict import judge

_POOL = pytest.StashKey[Pool]()
_DEFAULT_SECONDS = 120.0
# How long the others may go on once a rank has failed or skipped.
_GRACE_SECONDS = 3.0
# Gathering the stacks must end before pytest-timeout does.
_STACKS_SECONDS = 5.0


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
        options = parse_options(sizes[0], given)
        classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        attributes = {
            name: pack(value, f"'self.{name}'")
            for name, value in getattr(item.instance, "__dict__", {}).items()
        }
        arguments = _arguments(values, groups, options)
    except (TypeError, ValueError) as error:
        raise pytest.fail.Exception(f"world_size: {error}", pytrace=False) from None
    test = NamedTest(classes, item.originalname, attributes)
    module = item.getparent(pytest.Module)
    assert module is not None
    loop = item.funcargs.get("anyio_backend")
    _run(item, test, [module.path], arguments, options, loop)


def run_fixture(
    request: pytest.FixtureRequest,
    function: Callable[..., object],
    values: Mapping[str, object],
    wants_group: bool,
    options: Options,
) -> list[Any]:
    __tracebackhide__ = True
    try:
        arguments = _arguments(values, ["group"] if wants_group else [], options)
        packed = pack(function, "Something that it refers to")
    except TypeError as error:
        message = f"distributed fixture {request.fixturename!r}: {error}"
        raise pytest.fail.Exception(message, pytrace=False) from None
    file = getattr(sys.modules.get(function.__module__), "__file__", None)
    # Only a test module may be out of the reach of an ordinary import.
    module = request._pyfuncitem.getparent(pytest.Module)
    files = [module.path] if module and file and Path(file) == module.path else []
    outcomes = _run(
        request._pyfuncitem, packed, files, arguments, options, values.get("anyio_backend")
    )
    return [unpack(each.value, "The fixture's result") for each in outcomes]


def _arguments(
    values: Mapping[str, object], groups: Collection[str], options: Options
) -> dict[str, bytes | Local]:
    if groups and not options.join:
        raise TypeError("with join=False there is no `group` fixture. Call aiocoll.join() yourself")
    arguments: dict[str, bytes | Local] = dict.fromkeys(groups, Local.GROUP)
    for name, value in values.items():
        if isinstance(value, pytest.MonkeyPatch):
            arguments[name] = Local.MONKEYPATCH
        elif isinstance(value, _TIED_TO_PYTEST):
            raise TypeError(
                f"The value of {name!r} cannot be sent to another process: it works only in "
                "pytest's own. Use it in a fixture, and pass the test what it needs"
            )
        elif name not in groups:
            arguments[name] = pack(value, f"The value of {name!r}")
    return arguments


_TIED_TO_PYTEST = (
    pytest.CaptureFixture,
    pytest.Config,
    pytest.FixtureRequest,
    pytest.LogCaptureFixture,
    pytest.WarningsRecorder,
)


def _run(
    item: pytest.Item,
    target: NamedTest | bytes,
    files: list[Path],
    arguments: dict[str, bytes | Local],
    options: Options,
    event_loop: object,
) -> list[Outcome]:
    __tracebackhide__ = True
    pool, ranks = _pool(item.config), range(options.world_size)
    address, token = f"ipc://{pool.folder}/{secrets.token_hex(4)}", secrets.token_hex(16)
    token = options.for_join.get("token") or token
    variables = [_variables(item.config, options, rank, address, token) for rank in ranks]
    loop = event_loop or "asyncio"
    sent = [
        *arguments.values(),
        *([target] if isinstance(target, bytes) else target.attributes.values()),
    ]
    if any(isinstance(each, bytes) and b"conftest" in each for each in sent):
        files = [*_conftests(item), *files]
    request = Request(_surroundings(item, files), target, arguments, options, address, token, loop)
    # Imports come first and apart, so that a limit means the same in a new process and a used one.
    for step, limit in ((replace(request, target=None), None), (request, options.timeout)):
        timeout = _timeout(item.config, limit)
        outcomes = pool.run(
            run_rank,
            [(step, rank) for rank in ranks],
            env_for_each_rank=variables,
            timeout=timeout,
            capture=item.config.getoption("capture", "no") != "no",
            grace=_GRACE_SECONDS,
        )
        judge(item, outcomes, timeout)
    return outcomes


def _pool(config: pytest.Config) -> Pool:
    if _POOL not in config.stash:
        config.stash[_POOL] = Pool({"OMP_NUM_THREADS": "1"})
        config.add_cleanup(config.stash[_POOL].close)
    return config.stash[_POOL]


def _timeout(config: pytest.Config, limit: float | None) -> float:
    deadline = getattr(config.pluginmanager.get_plugin("aiocoll-timeout"), "deadline", None)
    if deadline is None:
        return _DEFAULT_SECONDS if limit is None else limit
    left = max(0.0, float(deadline) - time.monotonic())
    return min(left - min(_STACKS_SECONDS, left / 3), math.inf if limit is None else limit)


def _variables(
    config: pytest.Config, options: Options, rank: int, address: str, token: str
) -> dict[str, str | None]:
    size = options.world_size
    place = rank_variables(rank, size, rank, size)
    place |= {"AIOCOLL_ADDRESS": address, "AIOCOLL_TOKEN": token}
    variables: dict[str, str | None] = {**place} if options.env else dict.fromkeys(place)
    if backend := config.getoption("aiocoll_backend", None):
        variables["AIOCOLL_BACKEND"] = backend
    return variables


def _conftests(item: pytest.Item) -> list[Path]:
    """Those that a pickle can refer to. `sys.path` may lead to none, or to another of that name."""
    modules = item.config.pluginmanager._getconftestmodules(item.path.parent)
    return [Path(str(each.__file__)) for each in modules if sys.modules.get(each.__name__) is each]


def _surroundings(item: pytest.Item, files: list[Path]) -> Surroundings:
    config = item.config
    mode = config.getoption("importmode")
    filters = []
    for each in warnings.filters:
        with suppress(TypeError):
            filters.append(pack(each, "A filter"))
    arguments = (
        f"--import-mode={mode}",
        f"--assert={config.getoption('assertmode')}",
        f"--verbosity={config.get_verbosity()}",
        f"--rootdir={config.rootpath}",
        f"--override-ini=python_files={' '.join(config.getini('python_files'))}",
        f"--override-ini=consider_namespace_packages={config.getini('consider_namespace_packages')}",
    )
    # pytest marks every package of a distribution that has a plugin, so ours too.
    marked = getattr(config.pluginmanager.rewrite_hook, "_must_rewrite", ())
    rewritten = [name for name in marked if not name.startswith("aiocoll")]
    return Surroundings(filters, arguments, rewritten, config.rootpath, files)
