"""One rank's UCC context and team, and the requests that calls become."""

import json
import os
import time
from typing import Any

import numpy as np

from aiocoll.backend import Buffer, Call, Context

from . import _abi, _library, _log, _network, _sockets
from ._abi import ffi
from ._worker import Worker

_NEEDED = {
    # The default for small arrays sums in a different order on each rank. In this one, a single
    # rank works out each element. And `_admit_self` needs every alltoall to connect alike.
    "UCC_TL_UCP_TUNE": (
        "allreduce:0-inf:@sra_knomial#reduce:0-inf:@knomial#alltoall:0-inf:@pairwise"
    ),
    # Otherwise only one poll in a thousand reaches UCX when no request is running.
    "UCC_THROTTLE_PROGRESS": "0",
    # `Worker` knows of one.
    "UCC_TL_UCP_SERVICE_WORKER": "0",
}
_PREFERRED = {
    # UCX uses only transports that can survive a peer's death, which this one has to be told to.
    "UCX_SYSV_ERROR_HANDLING": "y",
    # Each poll has to win the GIL back afterwards, so it should get much done.
    "UCC_TL_UCP_NPOLLS": "100",
    # It is for the core to say when a silent peer is lost, so TCP waits for 20 minutes.
    "UCX_TCP_KEEPINTVL": "10s",
    "UCX_TCP_KEEPCNT": "120",
}

# How long closing waits for a slow link to carry what finished calls have sent.
_DELIVER_SECONDS = 10.0

# Up to this size, UCX sends host memory in one piece, which arrives whole or not at all.
_ONE_PIECE_BYTES = 256


class Team:
    """One thread at a time may use it."""

    def __init__(self, context: Context) -> None:
        self._rank, self._size = context.rank, context.world_size
        self._library = _library.load()
        self._c = self._library.c
        versions = [each.decode() for each in context.exchange(self._library.version.encode())]
        for rank, version in enumerate(versions):
            if version != versions[0]:
                raise RuntimeError(
                    f"rank 0 has UCC {versions[0]} and rank {rank} has {version}, whose "
                    "algorithms may differ. Install one version on all"
                )
        if context.gpu is not None:
            self._require_cuda(context)
        routes = _network.routes(context, self._library.ucx_version)
        if devices := routes.get("UCX_NET_DEVICES"):
            _network.wait_until_running(devices.partition(",")[0])
        self._context = ffi.new("void **")
        self._team = ffi.new("void **")
        self._requests: set[Any] = set()
        self._on_gpu = context.gpu is not None
        # UCX warns of our settings for transports that are not in use, or that its build lacks.
        ours = not {"UCX_TLS", "UCX_NET_DEVICES"} & os.environ.keys()
        expected = (b"unused env", b"not available") if ours else (b"unused env",)
        preferred = _PREFERRED | _network.tuning(context)
        with _library.settings(_NEEDED | routes, preferred), _log.expecting(*expected):
            self._create_context()
        _network.make_segments_private()
        try:
            self._worker = Worker(self._library, self._context[0])
        except BaseException:
            self._c.ucc_context_destroy(self._context[0])
            raise
        try:
            self._admit_peers(context)
            self._create_team(context)
        except BaseException:
            with _log.expecting(b""):
                if self._worker.destroy():
                    self._c.ucc_context_destroy(self._context[0])
            raise

    def _admit_peers(self, context: Context) -> None:
        self._listeners = _sockets.Listeners(self._worker.address())
        own = self._listeners.addresses
        peers = [*map(json.loads, context.exchange(json.dumps([context.address, own]).encode()))]
        self._ends = frozenset((ip, port) for _, ends in peers for ip, port in ends)
        self._listeners.admit([ip for ip, _ in (*peers, *self._ends)])
        others = set(range(self._size)) - {self._rank}
        self._unmet: set[tuple[str, int | None]] = {
            (kind, peer) for kind in ("send", "recv") for peer in others
        }
        self._connected = time.monotonic()
        self._own_ips = [ip for ip, _ in own]
        self._tried: set[tuple[str, int | None]] = set()

    def _admit_self(self, call: Call) -> None:
        """An algorithm may send to its own rank, for which UCX connects to its own port."""
        if call.kind not in ("send", "recv") and (case := _case_of(call)) not in self._tried:
            if not self._unmet:
                self._listeners.admit(self._own_ips)
            self._tried.add(case)
            self._unmet.add(case)

    def note_success(self, call: Call) -> None:
        """UCX connects on first use. Once messages have gone every way, nobody more is let in."""
        if self._unmet:
            self._connected = time.monotonic()
            self._unmet.discard(_case_of(call))
            if not self._unmet:
                self._listeners.admit(())

    def has_unsent_data(self) -> bool:
        return _sockets.have_unsent_data(self._ends, self._connected)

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
        self._admit_self(call)
        request = ffi.new("ucc_coll_req_t **")
        check, action = self._library.check, f"start a {call.kind}"
        check(self._c.ucc_collective_init(self._describe(call), request, self._team[0]), action)
        self._requests.add(request[0])
        check(self._c.ucc_collective_post(request[0]), action, moves_data=True)
        return request[0]

    def poll(self) -> None:
        status = self._c.ucc_context_progress(self._context[0])
        self._library.check(status, "run a call", moves_data=True)

    def collect(self, request: Any) -> bool:
        """Whether the request has succeeded, in which case it is no more."""
        if self._library.check(request.status, "run a call") != _abi.UCC_OK:
            return False
        self._requests.remove(request)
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

    def deliver(self) -> None:
        """Wait until what was sent has reached the peers' hosts."""
        deadline = time.monotonic() + _DELIVER_SECONDS
        self.poll()
        while self.has_unsent_data() and time.monotonic() < deadline:
            time.sleep(0.005)
            self.poll()

    def destroy(self) -> None:
        """Release everything, whatever is running, and with no answer from any peer."""
        with _log.expecting(b""):  # UCX warns of each transfer that it drops.
            replaced = self._worker.destroy()
            # A kernel may still be using the scratch memory of a request.
            for request in () if self._on_gpu else self._requests:
                request.status = _abi.UCC_ERR_TIMED_OUT  # UCC would refuse one that is running.
                self._c.ucc_collective_finalize(request)
            self._c.ucc_team_destroy(self._team[0])
            if replaced:
                self._c.ucc_context_destroy(self._context[0])


def _case_of(call: Call) -> tuple[str, int | None]:
    """Equal for calls that use the same connections. A collective's algorithm goes by its size."""
    if call.kind in ("send", "recv"):
        return call.kind, call.peer
    return call.kind, sum(each.nbytes for each in (*call.inputs, *call.outputs)).bit_length()


def _memory(buffer: Buffer) -> tuple[int, int, int, int]:
    dtype, memory_type = _abi.DTYPES[buffer.dtype], _abi.MEMORY_TYPES[buffer.device]
    return buffer.address, buffer.count, dtype, memory_type
