"""One group's communicator, and the MPI requests that its calls become."""

import itertools
import json
from functools import partial

import numpy as np
from mpi4py import MPI

from aiocoll.backend import Call, Context

from ._progress import Work, progress

# MPI before 4.0 counts in a C int.
_PIECE_BYTES = 2**30
_DATA, _COUNTS = 0, 1
_BITWISE = {"and": MPI.BAND, "or": MPI.BOR, "xor": MPI.BXOR}
_OPS = {"sum": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX, **_BITWISE}
_SENT, _RECEIVED, _COLLECTIVES = range(3)

_serials = itertools.count()


class Communicator:
    """Once it is open, only the progress thread calls MPI for it."""

    def __init__(self, context: Context) -> None:
        if not MPI.Is_initialized() or MPI.Is_finalized():
            raise RuntimeError("MPI is not running. Join between MPI.Init_thread and MPI.Finalize")
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise RuntimeError(
                "MPI was initialised without MPI_THREAD_MULTIPLE. Leave mpi4py.rc.thread_level at "
                "'multiple', and use an MPI that has it"
            )
        progress.watch_finalize()
        world = MPI.COMM_WORLD
        # Groups may open at the same time, in any order, so each needs a tag of its own.
        tag = (next(_serials) * world.size + world.rank) % (world.Get_attr(MPI.TAG_UB) or 32767)
        peers = list(map(json.loads, context.exchange(json.dumps([world.rank, tag]).encode())))
        everyone = world.Get_group()
        members = everyone.Incl([rank for rank, _ in peers])
        try:
            self._comm = world.Create_group(members, peers[0][1])
        finally:
            members.Free()
            everyone.Free()
        self._comm.Set_errhandler(MPI.ERRORS_RETURN)
        self._counts = np.zeros((context.world_size, 3), np.int64)

    def start(self, call: Call) -> None:
        nbytes = sum(each.nbytes for each in (*call.inputs, *call.outputs))
        progress.submit(Work(self, partial(self._post, call), call.finish, nbytes))

    def close(self) -> None:
        """MPI cannot call a collective off, so unfinished calls keep their buffers."""
        theirs = np.empty_like(self._counts)
        post, free = partial(self._exchange_counts, theirs), partial(self._free, theirs)
        progress.close(self, Work(self, post, free))

    def _post(self, call: Call, requests: list[MPI.Request]) -> None:
        comm, peer = self._comm, call.peer or 0
        if call.kind in ("send", "recv"):
            self._counts[peer, _SENT if call.kind == "send" else _RECEIVED] += 1
        else:
            self._counts[:, _COLLECTIVES] += 1
        array = (call.inputs or call.outputs)[0].array
        step = _PIECE_BYTES // array.itemsize
        for piece in (array[at : at + step] for at in range(0, array.size, step)):
            if call.kind == "send":
                requests.append(comm.Isend(piece, peer, _DATA))
            elif call.kind == "recv":
                requests.append(comm.Irecv(piece, peer, _DATA))
            elif call.kind == "broadcast":
                requests.append(comm.Ibcast(piece, peer))
            else:
                # Named, since NumPy's code for an unaligned array is not one that mpi4py knows.
                typed = [piece.view(np.uint8), MPI.Datatype.fromcode(piece.dtype.char)]
                requests.append(comm.Iallreduce(MPI.IN_PLACE, typed, _OPS[call.op]))

    def _exchange_counts(self, theirs: np.ndarray, requests: list[MPI.Request]) -> None:
        for peer in range(len(theirs)):
            requests.append(self._comm.Irecv(theirs[peer], peer, _COUNTS))
            requests.append(self._comm.Isend(self._counts[peer], peer, _COUNTS))

    def _free(self, theirs: np.ndarray, error: object = None) -> None:
        # MPI reuses a freed communicator's identity, so a message that nobody took could turn up
        # in a later group. One whose ranks stopped at different calls is therefore kept.
        mirrored = theirs[:, [_RECEIVED, _SENT, _COLLECTIVES]]
        if error is None and np.array_equal(mirrored, self._counts):
            self._comm.Free()
