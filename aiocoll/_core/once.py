"""`once`: a cache for what must exist only once, such as a stream or a thread."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

from aiocoll._core.locks import interrupt_safe_lock

Function = TypeVar("Function", bound=Callable[..., Any])


def once(make: Function) -> Function:
    """A decorator like ``functools.cache``, except that threads which ask together share one call.

    With ``functools.cache`` each of them would call the function, and get a result of its own.
    Calls with other arguments do not wait. An error is not cached.

    Args:
        make: A function whose arguments are positional and hashable.
    """
    made = functools.cache(make)
    locks: dict[tuple[object, ...], Any] = {}

    @functools.cache  # Later calls run no Python, and take no lock.
    @functools.wraps(make)
    def get(*arguments: object) -> object:
        # By process, since a fork may leave a lock held by a thread that the child lacks.
        with locks.setdefault((os.getpid(), *arguments), interrupt_safe_lock(reentrant=True)):
            return made(*arguments)

    return cast(Function, get)
