"""Runs a test or a distributed fixture in one rank's process."""

import functools
import inspect
from collections.abc import Awaitable
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import anyio
import pytest

from aiocoll._api.joining import join
from aiocoll._api.registry import abort_all
from aiocoll._launch.processes.pickling import pack, unpack
from aiocoll.testing._pytest.importing import Surroundings
from aiocoll.testing._pytest.verdict import RankReport

# A pickle, or the name of what each rank makes for itself.
Argument = bytes | Literal["group", "monkeypatch"]


@dataclass(frozen=True)
class RankCall:
    """What the ranks are to run."""

    target: list[str] | bytes  # The classes and the name of a test, or a pickled fixture.
    attributes: dict[str, bytes]  # Of the test's ``self``.
    arguments: dict[str, Argument]
    event_loop: Any  # The value of the ``anyio_backend`` fixture.
    for_join: dict[str, Any] | None = None

    def run(self, modules: list[ModuleType], rank: int, stack: ExitStack) -> bytes | None:
        function = self._function(modules)
        values = {
            name: unpack(value, f"The value of {name!r}")
            for name, value in self.arguments.items()
            if isinstance(value, bytes)
        }
        group = join(rank=rank, **self.for_join).wait() if self.for_join else None
        own = {"group": group, "monkeypatch": stack.enter_context(pytest.MonkeyPatch.context())}
        values |= {name: own[it] for name, it in self.arguments.items() if isinstance(it, str)}
        result = function(**values)
        if inspect.isasyncgen(result) or inspect.isgenerator(result):
            pytest.fail("it yields, so its body did not run. Only an ordinary fixture can yield")
        if inspect.isawaitable(result):
            loop = self.event_loop or "asyncio"
            library, options = (loop, {}) if isinstance(loop, str) else loop
            result = anyio.run(_await, result, backend=library, backend_options=options)
        if group is not None:
            group.close().wait()
        return pack(result, "The fixture's result") if isinstance(self.target, bytes) else None

    def _function(self, modules: list[ModuleType]) -> Any:
        if isinstance(self.target, bytes):
            return unpack(self.target, "The fixture's function")
        *classes, test = self.target
        owner: Any = functools.reduce(getattr, classes, modules[-1])
        owner = owner() if classes else owner
        for name, value in self.attributes.items():
            setattr(owner, name, unpack(value, f"'self.{name}'"))
        return getattr(owner, test)


def run_rank(surroundings: Surroundings, call: RankCall | None, rank: int) -> bytes | None:
    """With no ``call``, do nothing but the imports."""
    with ExitStack() as stack:
        # Last, so that a failure is timed before the peers hear of it.
        stack.callback(abort_all)
        try:
            modules = stack.enter_context(surroundings.entered())
            return call.run(modules, rank, stack) if call else None
        except BaseException as error:
            raise RankReport.of_error(error) from error


async def _await(work: Awaitable[Any]) -> Any:
    return await work
