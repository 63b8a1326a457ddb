"""The example backend, for groups whose log goes over ZeroMQ, as it does between hosts."""

import os

from internals import FOR_GOOD
from internals.faults import log_over_network
from socket_backend import SocketBackend

__all__ = ["SocketBackend"]


# The variable ends with the test, while this module stays imported.
log_over_network(FOR_GOOD, when=lambda: "TEST_RANKS_APART" in os.environ)
