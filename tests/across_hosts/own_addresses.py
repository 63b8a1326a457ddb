"""The IP address at which each rank is called, as its backend is told it."""

from contextlib import contextmanager
from unittest import mock

from aiocoll_zmq import ZmqBackend


@contextmanager
def noted_addresses():
    """Gives a function that lists them, for the latest group to open on zmq in the block."""
    with mock.patch.object(
        ZmqBackend, "__init__", autospec=True, side_effect=ZmqBackend.__init__
    ) as opened:
        yield lambda group: group.allgather_object(opened.call_args.args[1].address).wait()
