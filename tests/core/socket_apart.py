"""The example backend, for groups whose log goes over ZeroMQ, as it does between hosts."""

from socket_backend import SocketBackend

from aiocoll._backends import discovery

__all__ = ["SocketBackend"]

_all_share_memory = discovery.all_share_memory


def _unless_socket_is_wanted(offers):
    return discovery._offers.decode(offers[0]).wanted != "socket" and _all_share_memory(offers)


discovery.all_share_memory = _unless_socket_is_wanted
