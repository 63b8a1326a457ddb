"""The control plane: how ranks find each other, and how they learn that one has gone."""

from aiocoll._control.channel import ControlChannel
from aiocoll._control.joining import JoinSpec, join_channel, join_running_channel
from aiocoll._control.listener import ControlListener
from aiocoll._control.rendezvous.server import serve_rendezvous
from aiocoll._control.status_query import Status, query_status
from aiocoll._control.transport.address import Address, parse_address

__all__ = [
    "Address",
    "ControlChannel",
    "ControlListener",
    "JoinSpec",
    "Status",
    "join_channel",
    "join_running_channel",
    "parse_address",
    "query_status",
    "serve_rendezvous",
]
