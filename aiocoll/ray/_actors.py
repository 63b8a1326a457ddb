"""Makes a group out of Ray actors."""

import inspect
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.client.common import ClientActorHandle

import aiocoll
from aiocoll.lowlevel import check_timeout

from . import _inside
from ._waiting import Deadline, in_thread, results

_CHOSEN_HERE = {"name", "rank", "world_size", "address", "token", "join_timeout"}
_ASK_AGAIN_SECONDS = 0.02


def join_actors(
    actors: Iterable[Any],
    name: str = "default",
    *,
    ranks: Iterable[int] | None = None,
    timeout: float = 300,
    **join_options: Any,
) -> None:
    """Make Ray actors the ranks of a new group, which each finds with `aiocoll.get_group`.

    It blocks until they have joined. If that fails, no actor is left in the group.

    Args:
        actors: Their handles. Their classes need no method for this.
        name: The group's name.
        ranks: Each actor's rank. By default its place in ``actors``.
        timeout: Seconds for them to start and join.
        join_options: For `aiocoll.join` on each, apart from ``rank``, ``world_size``, ``address``,
            ``token`` and ``join_timeout``.

    Raises:
        TypeError, ValueError: For a bad argument.
        RendezvousError: An actor did not answer in time.
        WorkerError: An actor died, or failed to join.

    Example::

        join_actors([Shard.remote() for _ in range(4)])
    """
    ordered, seconds = _by_rank(actors, ranks), check_timeout(timeout, "timeout")
    check_join(name, join_options)
    form(ordered, name, join_options, Deadline(seconds))


async def join_actors_async(
    actors: Iterable[Any],
    name: str = "default",
    *,
    ranks: Iterable[int] | None = None,
    timeout: float = 300,
    **join_options: Any,
) -> None:
    """`join_actors`, with the event loop left free.

    Args:
        actors, name, ranks, timeout, join_options: As for `join_actors`.
    """
    ordered, seconds = _by_rank(actors, ranks), check_timeout(timeout, "timeout")
    check_join(name, join_options)
    await in_thread(lambda deadline: form(ordered, name, join_options, deadline), seconds)


def form(actors: Sequence[Any], name: str, options: Mapping[str, Any], deadline: Deadline) -> None:
    """Join ``actors``, which are in the order of their ranks."""
    calls = [_caller(actor) for actor in actors]
    token = secrets.token_urlsafe(32)

    def everywhere(step: Callable[..., Any], *args: object) -> list[Any]:
        return results([call(step, *args) for call in calls], name, deadline)

    one_host = len(set(everywhere(_inside.locate, name))) == 1
    formed = False
    try:
        [address] = results([calls[0](_inside.reserve, token, one_host)], name, deadline)
        shared = dict(options, world_size=len(calls), address=address, token=token)
        shared["join_timeout"] = deadline.seconds
        begun = [call(_inside.begin, name, rank, shared) for rank, call in enumerate(calls)]
        results(begun, name, deadline)
        while not all(everywhere(_inside.has_joined, token)):
            deadline.has_time_left()  # The joins time out by themselves, and say who was missing.
            time.sleep(_ASK_AGAIN_SECONDS)
        formed = True
        results([call(_inside.keep, token) for call in calls], name, Deadline(deadline.seconds))
    except BaseException:
        with suppress(RayError):
            undone = [call(_inside.undo, token, name if formed else None) for call in calls]
            ray.wait(undone, num_returns=len(undone), timeout=2)
        raise


def check_join(name: object, options: Mapping[str, Any]) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a group's name must be a str, not {type(name).__name__}")
    allowed = inspect.signature(aiocoll.join).parameters.keys() - _CHOSEN_HERE
    if refused := sorted(options.keys() - allowed):
        raise TypeError(
            f"{', '.join(refused)} cannot be given here. The options for the join are"
            f" {', '.join(sorted(allowed))}"
        )


def _caller(actor: Any) -> Callable[..., Any]:
    if not hasattr(actor, "__ray_call__"):
        # A Ray Client handle lists only the methods that the user wrote, unless it is made
        # without the class: then it asks the cluster, where Ray has added its own.
        actor = ClientActorHandle(actor.actor_ref)
    call: Callable[..., Any] = actor.__ray_call__.remote
    return call


def _by_rank(actors: Iterable[Any], ranks: Iterable[int] | None) -> list[Any]:
    handles = list(actors)
    for actor in handles:
        if not isinstance(actor, ActorHandle | ClientActorHandle):
            raise TypeError(
                f"actors must be handles, as from Class.remote(), not {type(actor).__name__}"
            )
    if not handles:
        raise ValueError("a group needs at least one actor")
    if len(set(handles)) < len(handles):
        raise ValueError("an actor is listed twice. Each can hold one rank")
    order = list(range(len(handles)) if ranks is None else ranks)
    if len(order) != len(handles) or set(order) != set(range(len(handles))):
        raise ValueError(
            f"ranks must hold each of 0 to {len(handles) - 1} once, one for each actor, not {order}"
        )
    return [handles[order.index(rank)] for rank in range(len(handles))]
