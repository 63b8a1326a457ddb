"""What no public name shows: whether anything is left behind, and which way a call has gone."""

from aiocoll import _native
from aiocoll._api.group import open_groups
from aiocoll._backends import launcher
from aiocoll._runtime.fast_path import FastPathFuture


def began_on_fast_path(future):
    """Native code took the call, and may yet hand it to a plan."""
    return isinstance(future, _native.FastFuture)


def stays_on_fast_path(future):
    return isinstance(future, FastPathFuture)


def log_of(group):
    """Its ``shared`` tells whether it is in shared memory."""
    return group._dispatcher.log


def remembered(group):
    """How many keys and scopes this rank's matcher holds."""
    log_of(group).waiting()  # An idle rank has not read the latest records.
    return group._dispatcher.native.remembered()


def has_operations(group):
    return bool(group.stats().pending or group._dispatcher.operations)


def has_messages_or_scopes(group):
    dispatcher = group._dispatcher
    return bool(dispatcher.inbox.boxes or dispatcher.open_scopes or dispatcher.queued)


def running_launchers():
    return set(launcher._running)


def groups_that_are_open():
    return set(open_groups)


def tasks_and_waits(publisher):
    return len(publisher._tasks), len(publisher._promises)


def open_join_blocks(group):
    """How many ``with optimizer.join()`` blocks count as open on this group."""
    from aiocoll.torch._optimizer.coordinator import coordinator_of

    return coordinator_of(group).joins
