"""`Collectives`: those that work in place, the barrier, and those of objects."""

from typing import Any, Unpack, overload

from aiocoll._api.base_communicator import BaseCommunicator
from aiocoll._api.hints import Key, Options, T
from aiocoll._arrays.dtypes import Op
from aiocoll._core.future import Future
from aiocoll._ops import fixed_size, variable_size
from aiocoll._runtime.fast_path import scoped_threads


class Collectives(BaseCommunicator):
    """The part of `Communicator` that reduces, broadcasts, and shares objects."""

    def allreduce(
        self,
        t: T,
        op: Op = "sum",
        *,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[T]:
        """Reduce ``t`` over all ranks, in place. Every rank gets the same bits.

        Args:
            t: An array or a number, or lists, tuples and dicts of those, nested. It is one
                operation however many there are. Its arrays belong to the call until that is done.
            op: "sum", "prod", "min", "max", "avg", "and", "or" or "xor", or a `ReduceOp`.
            key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
            timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Returns:
            A future of ``t``. Python numbers, NumPy scalars and JAX arrays cannot be changed in
            place, so they come as new ones, in new containers. Python ints are exact.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
                times out.

        Example::

            await group.allreduce(gradients, "avg")
            totals = await group.allreduce({"loss": 0.25, "samples": 32})
        """
        if future := self._offer("allreduce", None, t, op, None, key, timeout, stream):
            return future
        if self._fast_path.repeats and stream is None and not scoped_threads:
            encoded = b"" if key is None else self._encode(key)
            if future := self._fast_path.offer_repeat(t, op, encoded, timeout):
                return future
        future = self._collective("allreduce", key, timeout, stream, fixed_size.allreduce, t, op)
        self._dispatcher.learn_repeat(t, op, future)
        return future

    def reduce(
        self,
        t: T,
        root: int = 0,
        *,
        op: Op = "sum",
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[T]:
        """Reduce ``t`` over all ranks into the root's. The other ranks' stays as it is.

        Args:
            t: As for `allreduce`.
            root: The rank that gets the result.
            op: "sum", "prod", "min", "max", "avg", "and", "or" or "xor", or a `ReduceOp`.
            key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
            timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Returns:
            A future of ``t``. On the root, what cannot be changed in place is new, as in
            `allreduce`.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
                times out.
        """
        if future := self._offer("reduce", root, t, op, None, key, timeout, stream):
            return future
        return self._collective("reduce", key, timeout, stream, fixed_size.reduce, t, root, op)

    def broadcast(
        self,
        t: T,
        root: int = 0,
        *,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[T]:
        """Copy the root's ``t`` into every rank's.

        Args:
            t: As for `allreduce`, with the same structure, shapes and dtypes on every rank. If only
                the root knows those, use `broadcast_object`.
            root: The rank that has the values.
            key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
            timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Returns:
            A future of ``t``. What cannot be changed in place is new, as in `allreduce`.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
                times out.

        Example::

            await group.broadcast(model.state_dict())
            seed = await group.broadcast(random.getrandbits(64))
        """
        if future := self._offer("broadcast", root, t, None, None, key, timeout, stream):
            return future
        return self._collective("broadcast", key, timeout, stream, fixed_size.broadcast, t, root)

    def barrier(self, *, key: Key | None = None, timeout: float | None = None) -> Future[None]:
        """Resolve once every rank has called it.

        Args:
            key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
            timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
                times out.
        """
        if future := self._offer("barrier", None, None, None, None, key, timeout, None):
            return future
        encoded = b"" if key is None else self._encode(key)
        return self._start("barrier", encoded, None, fixed_size.barrier(), timeout, None)

    @overload
    def broadcast_object(
        self, o: None = None, root: int = 0, *, like: object = None, **options: Unpack[Options]
    ) -> Future[Any]: ...

    @overload
    def broadcast_object(
        self, o: T | None, root: int = 0, *, like: object = None, **options: Unpack[Options]
    ) -> Future[T]: ...

    def broadcast_object(
        self,
        o: Any = None,
        root: int = 0,
        *,
        like: Any = None,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Give every rank the root's object.

        Args:
            o: On the root: None, numbers, str, bytes, lists, tuples, dicts, sets, dates and times,
                UUIDs, decimals, arrays and the types given to `register_type`, nested. Nothing is
                pickled. Ignored elsewhere.
            root: The rank that has it.
            like: An array of the library and device that new arrays are to have. By default the
                sender's.
            key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
            timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Returns:
            A future of a copy of it, or on the root of ``o`` itself.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, it is withdrawn or
                times out, or a type is not registered here.

        Example::

            config = await group.broadcast_object(load() if group.rank == 0 else None)
        """
        kind, make_plan = "broadcast_object", variable_size.broadcast_object
        if like is None and (
            future := self._offer_for_objects(kind, root, o, key, timeout, stream)
        ):
            return future
        return self._collective(kind, key, timeout, stream, make_plan, o, root, like)

    def allgather_object(
        self,
        o: T,
        *,
        like: Any = None,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[list[T]]:
        """List every rank's object.

        Args:
            o: As for `broadcast_object`.
            like: An array of the library and device that new arrays are to have. By default the
                sender's.
            key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
            timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Returns:
            A future of a list in rank order. This rank's item is ``o`` itself.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, it is withdrawn or
                times out, or a type is not registered here.
        """
        kind, make_plan = "allgather_object", variable_size.allgather_object
        if like is None and (
            future := self._offer_for_objects(kind, None, o, key, timeout, stream)
        ):
            return future
        return self._collective(kind, key, timeout, stream, make_plan, o, like)
