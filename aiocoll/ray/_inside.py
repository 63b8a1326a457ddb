"""The steps of a join, as ``__ray_call__`` runs them inside an actor.

None waits for another rank, so an async actor's loop goes on, and a join can be called off.
"""

from collections import defaultdict
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import ray
from anyio.from_thread import start_blocking_portal

import aiocoll
from aiocoll.lowlevel import reserve_address, socket_scope


class _Attempt(ExitStack):
    """A join that is under way in this actor. Closing it frees its address and its thread."""

    group: Future[aiocoll.Group] | None = None


# By token. Each stays until the driver has seen every rank's outcome.
_attempts: defaultdict[str, _Attempt] = defaultdict(_Attempt)


def locate(_: object, name: str) -> str:
    """Equal in two actors if they see the same files as the same user."""
    if aiocoll.is_initialized(name):
        raise ValueError(f"this actor is already in a group {name!r}. Close it, or use a new name")
    return socket_scope()


def reserve(_: object, token: str, one_host: bool) -> str:
    """An address on rank 0's host that nobody else is given while the group forms."""
    host = None if one_host else ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    return _attempts[token].enter_context(reserve_address(host))


def begin(_: object, name: str, rank: int, options: dict[str, Any]) -> None:
    attempt, joining = _attempts[options["token"]], aiocoll.join(name, rank=rank, **options)

    async def joined() -> aiocoll.Group:
        return await joining

    attempt.group = attempt.enter_context(start_blocking_portal()).start_task_soon(joined)


def has_joined(_: object, token: str) -> bool:
    group = _attempts[token].group
    return group is not None and group.done() and group.result() is not None


def keep(_: object, token: str) -> None:
    _attempts.pop(token, _Attempt()).close()


def undo(_: object, token: str, formed: str | None) -> None:
    """``formed`` names the group if every rank had joined, as `keep` may have let go of it."""
    with _attempts.pop(token, _Attempt()) as attempt:
        group = attempt.group
        if group is not None and not group.cancel() and group.exception() is None:
            group.result().abort()
        elif formed is not None and aiocoll.is_initialized(formed):
            aiocoll.get_group(formed).abort()
