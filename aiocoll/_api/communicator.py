"""`Communicator`: the collectives and messages that a rank can start."""

from aiocoll._api.base_communicator import scoped_threads
from aiocoll._api.collectives import Collectives
from aiocoll._api.gathering import Gathering
from aiocoll._api.hints import Key
from aiocoll._api.messages import Messages

__all__ = ["Communicator", "Key", "scoped_threads"]


class Communicator(Collectives, Gathering, Messages):
    """The base class that gives a group its operations."""
