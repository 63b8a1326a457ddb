"""The ZeroMQ backend: encrypted messages over TCP, with nothing to install."""

import zmq

from aiocoll.backend import Backend, Call, Context

from ._engine import Engine

__all__ = ["ZmqBackend"]


class ZmqBackend(Backend):
    """Moves host arrays between any hosts. The core composes every collective from its messages."""

    api_version = 1
    priority = -100  # Below the default too: any engine that someone has installed comes first.
    encrypts = True

    @classmethod
    def unavailable(cls) -> str | None:
        return None if zmq.has("curve") else "this libzmq lacks CURVE. Install pyzmq's wheel"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._engine = Engine(context) if context.world_size > 1 else None

    def start(self, call: Call) -> None:
        assert self._engine is not None  # A lone rank is given no calls.
        self._engine.start(call)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
