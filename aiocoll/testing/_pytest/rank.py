"""Runs a test or a distributed fixture in one rank's process."""

import functools
import inspect
import pickle
import time
import unittest
import warnings
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import anyio
import pytest

from aiocoll._api.group import Group
from aiocoll._api.joining import join
from aiocoll._api.registry import abort_all
from aiocoll._launch.processes.pickling import pack, unpack
from aiocoll._launch.processes.worker import is_consequence
from aiocoll.testing._pytest.importing import imported
from aiocoll.testing._pytest.messages import Ending, Local, NamedTest, RankEnded, Report, Request

_EVENT_LOOPS = {"anyio", "asyncio", "trio", "uvloop"}


def run_rank(request: Request, rank: int) -> bytes | None:
    with ExitStack() as stack:
        # Last, so that a failure is timed before the peers hear of it.
        stack.callback(abort_all)
        try:
            module = stack.enter_context(imported(request.surroundings))
            if request.target is None:
                return None
            stack.enter_context(warnings.catch_warnings())
            _filter_warnings(request.surroundings.warning_filters)
            return _call(request, request.target, rank, module, stack)
        except BaseException as error:
            raise RankEnded(_report(error)) from error


def _filter_warnings(pickled: list[bytes]) -> None:
    warnings.resetwarnings()
    for each in pickled:
        with suppress(Exception):  # A category that cannot be imported here is not raised here.
            warnings.filters.append(pickle.loads(each))  # type: ignore[attr-defined]


def _call(
    request: Request, target: NamedTest | bytes, rank: int, module: ModuleType, stack: ExitStack
) -> bytes | None:
    if isinstance(target, NamedTest):
        function = _find(module, target)
    else:
        function = unpack(target, "The fixture's function")
    arguments = {
        name: value if isinstance(value, Local) else unpack(value, f"The value of {name!r}")
        for name, value in request.arguments.items()
    }
    group = _join(request, rank) if request.options.join else None
    for name, value in request.arguments.items():
        if value is Local.GROUP:
            arguments[name] = group
        elif value is Local.MONKEYPATCH:
            arguments[name] = stack.enter_context(pytest.MonkeyPatch.context())
    result = function(**arguments)
    if inspect.isasyncgen(result) or inspect.isgenerator(result):
        pytest.fail("it yields, so its body did not run. Only an ordinary fixture can yield")
    if inspect.isawaitable(result):
        loop = request.event_loop
        library, options = (loop, {}) if isinstance(loop, str) else loop
        result = anyio.run(_await, result, backend=library, backend_options=options)
    if group is not None:
        group.close().wait()
    return None if isinstance(target, NamedTest) else pack(result, "The fixture's result")


async def _await(work: Awaitable[Any]) -> Any:
    return await work


def _join(request: Request, rank: int) -> Group:
    options = {"token": request.token, **request.options.for_join}
    return join(
        rank=rank, world_size=request.options.world_size, address=request.address, **options
    ).wait()


def _find(module: ModuleType, test: NamedTest) -> Callable[..., Any]:
    owner: Any = functools.reduce(getattr, test.classes, module)
    if test.classes:
        owner = owner()
        for name, value in test.attributes.items():
            setattr(owner, name, unpack(value, f"'self.{name}'"))
    function: Callable[..., Any] = getattr(owner, test.name)
    return function


def _report(error: BaseException) -> Report:
    when = time.monotonic()
    causes = _leaves(error)
    for kind, ending in (
        (pytest.xfail.Exception, Ending.XFAILED),
        ((pytest.skip.Exception, unittest.SkipTest), Ending.SKIPPED),
    ):
        if all(isinstance(cause, kind) for cause in causes):
            return Report(ending, str(causes[0]), when=when)
    lost = is_consequence(error)
    info = pytest.ExceptionInfo.from_exception(error)
    theirs = info.traceback.filter(info).filter(lambda at: not _is_machinery(Path(at.path)))
    summary = info.exconly(tryshort=True)
    info.traceback = theirs or info.traceback[-1:]
    pickled = None
    with suppress(TypeError):
        pickled = pack(error, "The exception")
    return Report(
        Ending.LOST_PEER if lost else Ending.FAILED,
        "failed: " + summary.partition("\n")[0],
        str(info.getrepr(style="short" if lost else "long", tbfilter=False, funcargs=not lost)),
        pickled,
        when,
    )


def _is_machinery(file: Path) -> bool:
    return file.parent == Path(__file__).parent or not _EVENT_LOOPS.isdisjoint(file.parts[-3:-1])


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in _leaves(each)]
    return [error]
