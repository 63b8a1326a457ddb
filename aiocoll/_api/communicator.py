"""`Communicator`: the collectives and messages that a rank can start."""

from aiocoll._api.collectives import Collectives
from aiocoll._api.gathering import Gathering
from aiocoll._api.messages import Messages


class Communicator(Collectives, Gathering, Messages):
    """The base class that gives a group its operations."""
