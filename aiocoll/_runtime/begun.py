"""Operations that the fast path has begun, and that get a plan only if Python has to go on.

These are the calls whose results have sizes that only their senders know. Native code finishes one
if all that comes is plain. Otherwise it is an operation like any other, whose first step has ended.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from aiocoll._ops import p2p, variable_size
from aiocoll._ops.operands import Operands
from aiocoll._ops.steps import Plan
from aiocoll._runtime.operation import Operation
from aiocoll._runtime.receive import Inbox, Receive
from aiocoll.backend import Call

T = TypeVar("T")

_NATIVE_STEPS = Call("barrier")


class _OnDemand(Generic[T]):
    """An attribute that is made when it is first read. Threads that race get the same one."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, instance: object, _: object) -> T:
        made: T = vars(instance).setdefault(self._make.__name__, self._make(instance))
        return made


def _on_demand(make: Callable[[Any], T]) -> T:
    return cast(T, _OnDemand(make))


class Begun(Operation[T]):
    """Such an operation. Its ``__init__`` never runs: native/python/state.hpp has its fields."""

    _dispatcher: Any
    _context: Any
    """What the caller gave as the offer's option."""
    _seen: bool
    """Once this is set, native code leaves it to Python to end the future."""

    finish = Operation._finish

    @_on_demand
    def _operands(self) -> Operands:
        operands: Operands = self._context or Operands(self._dispatcher.info, None)
        self._made = operands.made
        return operands

    @_on_demand
    def _plan(self) -> Plan[T]:
        plan = self._rest()
        next(plan)
        return plan

    def _rest(self) -> Plan[T]:
        """The plan. Its first step is not made, and it is sent the outcome of native code's."""
        raise NotImplementedError

    def _subscribe(self, callback: Callable[[Any], object]) -> None:
        self._seen = True
        super()._subscribe(callback)

    def _set_deadline(self, seconds: float) -> None:
        self._seen = True
        super()._set_deadline(seconds)


class BegunCollective(Begun[Any]):
    """A collective that starts by sharing notes."""

    # Unless native code has made the result: the notes, the key and the root, or what stopped it.
    _notes: tuple[tuple[bytes, ...], bytes, int] | BaseException | None

    def _rest(self) -> Plan[Any]:
        yield _NATIVE_STEPS
        left, self._notes = self._notes, None
        if left is None:
            return self._value
        if isinstance(left, BaseException):
            raise left
        notes, key, root = left
        peer = None if root < 0 else root
        call = Call(self._kind, peer=peer, key=key, signature=self._signature)
        return (yield from variable_size.resume(self._operands, call, notes, self._value))


class BegunReceive(Begun[Any], Receive[Any]):
    """A `recv` with no output, or a `recv_object`."""

    @_on_demand
    def _inbox(self) -> Inbox:
        inbox: Inbox = self._dispatcher.inbox
        return inbox

    @_on_demand
    def _call(self) -> Call | None:
        self._seen = True  # First, so that it does not end between this and the next.
        if self._done:
            return None
        call = p2p.open_receive(self._kind, self._peer)
        call.key, call.finish = self._key, self._finish
        return call

    def _rest(self) -> Plan[Any]:
        received = yield _NATIVE_STEPS
        unpack = p2p.unpack_arrays if self._kind == "recv" else p2p.unpack_object
        return (yield from unpack(self._operands, received, None))
