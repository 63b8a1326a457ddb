"""The example backend, for groups whose log goes over ZeroMQ, as it does between hosts."""

import os

from socket_backend import SocketBackend

from aiocoll._backends import selection

__all__ = ["SocketBackend"]

_all_share_memory = selection.all_share_memory


def _unless_apart(offers):
    # The variable ends with the test, while this module stays imported.
    return "TEST_RANKS_APART" not in os.environ and _all_share_memory(offers)


selection.all_share_memory = _unless_apart
