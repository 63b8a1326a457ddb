"""One rank's UCC context and team, and the requests that calls become."""

import threading
import time
from typing import Any

import numpy as np

from aiocoll.backend import Buffer, Call, Context

from . import _abi, _library, _network
from ._abi import ffi

_NEEDED = {
    # The default for small arrays sums in a different order on each rank. In this one, a single
    # rank works out each element.
    "UCC_TL_UCP_TUNE": "allreduce:0-inf:@sra_knomial#reduce:0-inf:@knomial",
    # Otherwise only one poll in a thousand reaches UCX when no request is running.
    "UCC_THROTTLE_PROGRESS": "0",
}
_PREFERRED = {
    # UCX uses only transports that can survive a peer's death, which this one has to be told to.
    "UCX_POSIX_ERROR_HANDLING": "y",
    # Each poll has to win the GIL back afterwards, so it should get much done.
    "UCC_TL_UCP_NPOLLS": "100",
}

# How long closing waits for peers to confirm what was sent, and for a slow link to carry it.
_CONFIRM_SECONDS = 0.1
_DELIVER_SECONDS = 10.0

# Up to this size, UCX sends host memory in one piece, which arrives whole or not at all.
_ONE_PIECE_BYTES = 256


class Team:
    """One thread at a time may use it."""

    def __init__(self, context: Context) -> None:
        self._rank, self._size = context.rank, context.world_size
        self._library = _library.load()
        self._c = self._library.c
        card = b"%b %b" % (self._library.version.encode(), _network.machine())
        cards = [each.partition(b" ") for each in context.exchange(card)]
        for rank, (version, _, _) in enumerate(cards):
            if version != cards[0][0]:
                raise RuntimeError(
                    f"rank 0 has UCC {cards[0][0].decode()} and rank {rank} has "
                    f"{version.decode()}, whose algorithms may differ. Install one version on all"
                )
        if context.gpu is not None:
            self._require_cuda(context)
        self.connections = _network.Connections()
        routes = _network.routes(context, [machine for _, _, machine in cards])
        if interface := routes.get("UCX_NET_DEVICES"):
            _network.wait_until_running(interface)
        self._context = ffi.new("void **")
        self._team = ffi.new("void **")
        with _library.settings(_NEEDED | self.connections.settings, _PREFERRED | routes):
            self._create_context()
        try:
            self._create_team(context)
        except BaseException:
            self._destroy_context()
            raise

    def _require_cuda(self, context: Context) -> None:
        answers = context.exchange(b"y" if self._library.takes_cuda() else b"n")
        if b"n" in answers:
            raise RuntimeError(
                f"the CUDA modules of UCC or UCX do not load on rank {answers.index(b'n')}. They "
                "need the CUDA runtime that they were built for; UCC_LOG_LEVEL=debug says more"
            )

    def _create_context(self) -> None:
        # With no out-of-band exchange of its own, a context survives the death of a peer, and
        # holds no barrier when it is destroyed.
        c, check, config = self._c, self._library.check, ffi.new("void **")
        handle, params = self._library.handle, ffi.new("ucc_context_params_t *")
        check(c.ucc_context_config_read(handle, ffi.NULL, config), "read its settings")
        status = c.ucc_context_create(handle, params, config[0], self._context)
        c.ucc_context_config_release(config[0])
        check(status, "open its transports")

    def _create_team(self, context: Context) -> None:
        errors: list[BaseException] = []

        def allgather(source: Any, target: Any, size: int, _: Any, request: Any) -> int:
            parts = context.exchange(ffi.buffer(source, size)[:])
            ffi.buffer(target, size * context.world_size)[:] = b"".join(parts)
            request[0] = ffi.cast("void *", 1)
            return _abi.UCC_OK

        gather = ffi.callback(
            "int(char *, char *, size_t, void *, void **)",
            allgather,
            error=_abi.UCC_ERR_NO_MESSAGE,
            onerror=lambda kind, error, trace: errors.append(error),
        )
        finished = ffi.callback("int(void *)", lambda request: _abi.UCC_OK)
        self._callbacks = gather, finished
        params = ffi.new("ucc_team_params_t *")
        params.mask = (
            _abi.UCC_TEAM_PARAM_FIELD_EP
            | _abi.UCC_TEAM_PARAM_FIELD_EP_RANGE
            | _abi.UCC_TEAM_PARAM_FIELD_OOB
            | _abi.UCC_TEAM_PARAM_FIELD_ID
        )
        params.ep, params.ep_range = context.rank, _abi.UCC_COLLECTIVE_EP_RANGE_CONTIG
        params.id = 1  # Otherwise the ranks agree on one, in a wait that a death would not end.
        params.oob = (gather, finished, finished, ffi.NULL, context.world_size, context.rank)
        status = self._c.ucc_team_create_post(self._context, 1, params, self._team)
        if status >= 0:
            while (status := self._c.ucc_team_create_test(self._team[0])) > 0 and not errors:
                self.poll()
        if errors:
            raise errors.pop()
        self._library.check(status, "form a team")

    def steps(self, call: Call) -> list[Call]:
        """What to run for a call, one after the other. The last one finishes it.

        A rank learns of its own errors from UCC's log, but by then its algorithm may have passed
        wrong data on. So the data is followed by a token, which a rank with an error never sends.
        """
        buffers = (*call.inputs, *call.outputs)
        if all(each.nbytes <= _ONE_PIECE_BYTES and each.device == "cpu" for each in buffers):
            # It takes a third rank for data to be passed on.
            if call.kind in ("send", "recv", "barrier") or self._size == 2:
                return [call]
            tokens = [Call("barrier")]
        elif call.kind in ("send", "recv"):
            token = [Buffer(np.zeros(1, np.uint8), "uint8")]
            tokens = [Call(call.kind, call.inputs and token, call.outputs and token, "", call.peer)]
        else:
            # Word of a rank may come by way of others and outrun its data, but only once.
            tokens = [Call("barrier") for _ in range(min(self._size - 1, 2))]
        tokens[-1].finish = call.finish
        return [Call(call.kind, call.inputs, call.outputs, call.op, call.peer), *tokens]

    def post(self, call: Call) -> Any:
        """Begin a call, and return its request."""
        request = ffi.new("ucc_coll_req_t **")
        check, action = self._library.check, f"start a {call.kind}"
        check(self._c.ucc_collective_init(self._describe(call), request, self._team[0]), action)
        check(self._c.ucc_collective_post(request[0]), action, moves_data=True)
        return request[0]

    def poll(self) -> None:
        status = self._c.ucc_context_progress(self._context[0])
        self._library.check(status, "run a call", moves_data=True)

    def collect(self, request: Any) -> bool:
        """Whether the request has succeeded, in which case it is no more."""
        if self._library.check(request.status, "run a call") != _abi.UCC_OK:
            return False
        self._c.ucc_collective_finalize(request)
        return True

    def _describe(self, call: Call) -> Any:
        args = ffi.new("ucc_coll_args_t *")
        args.mask = _abi.UCC_COLL_ARGS_FIELD_FLAGS
        args.root = call.peer or 0
        kind, buffers = call.kind, [*call.inputs, *call.outputs]
        if kind in ("send", "recv"):
            # A broadcast within a set of two. With no tag, it has one that no collective has.
            assert call.peer is not None
            source, target = (self._rank, call.peer) if kind == "send" else (call.peer, self._rank)
            args.mask |= _abi.UCC_COLL_ARGS_FIELD_ACTIVE_SET
            args.root, args.active_set = source, (source, target - source, 2)
            kind = "broadcast"
        args.coll_type = _abi.COLLECTIVES[kind]
        if call.op:
            args.op = _abi.REDUCTIONS[call.op]
        if buffers:
            args.src.info, args.dst.info = _memory(buffers[0]), _memory(buffers[-1])
        if kind == "allreduce" or (kind == "reduce" and call.peer == self._rank):
            args.flags = _abi.UCC_COLL_ARGS_FLAG_IN_PLACE
        return args

    def destroy(self) -> None:
        """Release everything. No request may be left."""
        while self._c.ucc_team_destroy(self._team[0]) == _abi.UCC_INPROGRESS:
            self.poll()
        self._destroy_context()

    def _destroy_context(self) -> None:
        destroyed = threading.Event()

        def cut_when_delivered() -> None:
            deadline = time.monotonic() + _DELIVER_SECONDS
            while not destroyed.wait(_CONFIRM_SECONDS):
                if time.monotonic() > deadline or not self.connections.have_unsent_data():
                    self.connections.cut()

        watcher = threading.Thread(target=cut_when_delivered, name="aiocoll-ucc-close", daemon=True)
        try:
            watcher.start()
        except RuntimeError:  # The interpreter is exiting, which releases everything anyway.
            return
        self._c.ucc_context_destroy(self._context[0])
        destroyed.set()
        watcher.join()


def _memory(buffer: Buffer) -> tuple[int, int, int, int]:
    dtype, memory_type = _abi.DTYPES[buffer.dtype], _abi.MEMORY_TYPES[buffer.device]
    return buffer.address, buffer.count, dtype, memory_type
