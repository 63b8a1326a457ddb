"""The example backend, with one fault each."""

import ctypes
import os
import select

from socket_backend import SocketBackend

from aiocoll.backend import Call


class WrongSum(SocketBackend):
    """Claims to add int16, and leaves each rank its own values."""

    operations = ("send", "recv", "allreduce")
    dtypes = ("int16",)
    reductions = ("sum",)

    def start(self, call):
        call.finish() if call.kind == "allreduce" else super().start(call)


class EarlyCompletion(SocketBackend):
    """Reports a large send as soon as it is queued."""

    def start(self, call):
        if call.kind == "send" and call.inputs[0].nbytes > 2**21:
            super().start(Call("send", call.inputs, peer=call.peer))
            call.finish()
        else:
            super().start(call)


class BlockedLoop(SocketBackend):
    """Waits for a peer's large message without letting go of the GIL."""

    def start(self, call):
        if call.kind == "recv" and call.outputs[0].nbytes > 2**16 and self.context.rank == 0:
            watched = (ctypes.c_int * 2)(self._peers[call.peer].fileno(), select.POLLIN)
            ctypes.PyDLL(None).poll(watched, 1, -1)
        super().start(call)


class Idle(SocketBackend):
    """Reports success for everything, and moves nothing."""

    def start(self, call):
        call.finish()


class Unconcerned(SocketBackend):
    """Reports success for a call whose connection has failed."""

    def start(self, call):
        finish = call.finish
        super().start(
            Call(
                call.kind,
                call.inputs,
                call.outputs,
                peer=call.peer,
                finish=lambda error=None: finish(),
            )
        )


class Leaky(SocketBackend):
    def close(self):
        os.open(os.devnull, os.O_RDONLY)
        super().close()


class Crashing(SocketBackend):
    def start(self, call):
        if (call.inputs or call.outputs)[0].nbytes > 2**20:
            os.write(2, b"the engine's last words\n")
            os._exit(3)
        super().start(call)
