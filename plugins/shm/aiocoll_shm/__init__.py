"""The shared-memory backend: the default when all ranks are on one host."""

from aiocoll.backend import SharedMemoryBackend

__all__ = ["ShmBackend"]


class ShmBackend(SharedMemoryBackend):
    """Has the native core move large arrays too, through the memory that holds the log."""

    api_version = 1
    priority = 100
