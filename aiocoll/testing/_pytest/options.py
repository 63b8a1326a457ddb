"""The options that the marker and distributed fixtures share."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiocoll._api.joining import join
from aiocoll._core.validation import check_count, check_seconds

_CHOSEN_HERE = {"rank", "world_size", "address"}


@dataclass(frozen=True)
class Options:
    """The checked options of one marker or fixture."""

    world_size: int
    join: bool
    env: bool
    timeout: float | None
    for_join: dict[str, Any]


def parse_options(world_size: Any, given: Mapping[str, Any]) -> Options:
    world_size = check_count(world_size, "the world size")
    for_join = dict(given)
    joins, env = bool(for_join.pop("join", True)), bool(for_join.pop("env", True))
    timeout = for_join.pop("timeout", None)
    known = inspect.signature(join).parameters.keys() - _CHOSEN_HERE
    if unknown := sorted(for_join.keys() - known):
        choices = ", ".join(["join", "env", "timeout", *sorted(known)])
        raise TypeError(f"there is no option {unknown[0]!r}. Choose from {choices}")
    if for_join and not joins:
        raise TypeError(f"with join=False, pass {', '.join(for_join)} to your own aiocoll.join()")
    if timeout is not None:
        timeout = check_seconds(timeout, "timeout")
    return Options(world_size, joins, env, timeout, for_join)
