"""The control plane: how ranks find each other, and how they learn that one has gone."""

from aiocoll._control.channel import ControlChannel, ControlListener
from aiocoll._control.joining import JoinSpec, join_running_team, join_team
from aiocoll._control.rendezvous.server import serve_rendezvous
from aiocoll._control.status_query import Status, survey
from aiocoll._control.transport.address import Address, parse_address

__all__ = [
    "Address",
    "ControlChannel",
    "ControlListener",
    "JoinSpec",
    "Status",
    "join_running_team",
    "join_team",
    "parse_address",
    "serve_rendezvous",
    "survey",
]
