"""`BaseCommunicator`: how any operation of a rank is started."""

from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVarTuple

from aiocoll._core.call_keys import encode_key
from aiocoll._core.future import Future
from aiocoll._core.validation import check_rank
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import Plan
from aiocoll._runtime.fast_path import scoped_threads
from aiocoll._runtime.lifecycle import GroupRuntime

Arguments = TypeVarTuple("Arguments")


class BaseCommunicator:
    """A rank's place in its group, and the two ways to start a call: the fast path, or a plan."""

    def __init__(self, runtime: GroupRuntime) -> None:
        self._runtime = runtime
        self._dispatcher = runtime.dispatcher
        self._fast_path = runtime.dispatcher.fast_path
        # Starts a call on the fast path, or gives None. It is called with no Python function in
        # between, each of which would take a tenth of a small operation's time.
        self._offer = self._fast_path.offer
        self._info = runtime.dispatcher.info
        self._check = runtime.checks

    @property
    def rank(self) -> int:
        """This rank's number in the group, from 0."""
        return self._info.rank

    @property
    def world_size(self) -> int:
        """How many ranks the group has, lost ones included."""
        return self._info.size

    def _offer_for_objects(
        self, kind: str, peer: object, o: object, key: object, timeout: object, stream: object
    ) -> Future[Any] | None:
        """Offer the fast path a call that gets objects, whose arrays may be for a GPU."""
        operands = None
        if self._info.gpu.note_caller():
            operands = Operands(self._info, None)
            try:
                operands.expect(None)
            except Exception:
                return None  # The plan raises it, so that the call counts.
        return self._offer(kind, peer, o, operands, None, key, timeout, stream)

    def _collective(
        self,
        kind: str,
        key: object,
        timeout: object,
        stream: object,
        make_plan: Callable[[Operands, *Arguments], Plan[Any]],
        *arguments: *Arguments,
    ) -> Future[Any]:
        operands = Operands(self._info, stream)
        plan = make_plan(operands, *arguments)
        encoded = b"" if key is None else self._encode(key)
        return self._start(kind, encoded, None, plan, timeout, operands)

    def _start(
        self,
        kind: str,
        key: bytes,
        peer: int | None,
        plan: Plan[Any],
        timeout: object,
        operands: Operands | None,
    ) -> Future[Any]:
        future = self._submit(kind, key, peer, plan, timeout, operands)
        if operands is not None:
            future._made = operands.made
            if operands.handoff is not None:
                future._handoff = operands.handoff
        return future

    def _submit(
        self,
        kind: str,
        key: bytes,
        peer: int | None,
        plan: Plan[Any],
        timeout: object,
        operands: Operands | None,
    ) -> Future[Any]:
        if scoped_threads and (scope := scoped_threads.get(get_ident())):
            future: Future[Any] = scope._start(self, kind, key, peer, plan, timeout, operands)
            return future
        return self._dispatcher.start(kind, key, peer, plan, timeout, operands)

    def _peer(self, value: object, name: str) -> int:
        return check_rank(value, name, self._info.size)

    def _encode(self, key: object) -> bytes:
        if not self._check:
            raise ValueError(
                f"group {self._dispatcher.name!r} was joined with check=False, which refuses keys"
            )
        return encode_key(key)
