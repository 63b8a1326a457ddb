"""The plugin interface: all that a backend may import. docs/backends.md teaches it."""

from aiocoll._core.descriptors import filter_socket, open_descriptors, socket_ends
from aiocoll._core.exiting import ExitHold
from aiocoll._core.forking import closed_in_forks
from aiocoll._core.libtorch import preload_torch
from aiocoll._core.outcomes import DONE, Done, Outcome
from aiocoll.backend._calls import Buffer, Call
from aiocoll.backend._classes import (
    API_VERSION,
    Backend,
    Context,
    Gpu,
    SharedMemoryBackend,
    StreamBackend,
)

__all__ = [
    "API_VERSION",
    "DONE",
    "Backend",
    "Buffer",
    "Call",
    "Context",
    "Done",
    "ExitHold",
    "Gpu",
    "Outcome",
    "SharedMemoryBackend",
    "StreamBackend",
    "closed_in_forks",
    "filter_socket",
    "open_descriptors",
    "preload_torch",
    "socket_ends",
]
