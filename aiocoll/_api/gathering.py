"""`Gathering`: the collectives whose result is another array than their input."""

from collections.abc import Sequence
from typing import Any, Unpack, overload

from aiocoll._api.base_communicator import BaseCommunicator
from aiocoll._api.hints import A, ArrayOf, Key, Options, T
from aiocoll._arrays.dtypes import Op
from aiocoll._core.future import Future
from aiocoll._ops import fixed_size, variable_size


class Gathering(BaseCommunicator):
    """The part of `Communicator` that gathers and scatters arrays."""

    @overload
    def allgather(
        self, t: ArrayOf[A], *, out: None = None, concat: bool = False, **options: Unpack[Options]
    ) -> Future[A]: ...

    @overload
    def allgather(
        self, t: object, *, out: None = None, concat: bool = False, **options: Unpack[Options]
    ) -> Future[Any]: ...

    @overload
    def allgather(
        self, t: object, *, out: T, concat: bool = False, **options: Unpack[Options]
    ) -> Future[T]: ...

    def allgather(
        self,
        t: Any,
        *,
        out: Any = None,
        concat: bool = False,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Give every rank all ranks' arrays, in rank order.

        Args:
            t: An array, of the same shape and dtype on every rank. For other lengths, use
                `allgatherv`.
            out: Where the result goes: an array of its shape, or a list with one for each rank.
            concat: Join the arrays on dimension 0, instead of stacking them.
            key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
            timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Returns:
            A future of ``out``, or of a new array of shape ``(world_size, *t.shape)`` if stacked.
            That is of ``t``'s library if that is torch or CuPy, and otherwise NumPy's.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
                times out.

        Example::

            scores = await group.allgather(local_scores, concat=True)
        """
        if future := self._offer("allgather", None, t, concat, out, key, timeout, stream):
            return future
        make_plan = fixed_size.allgather
        return self._collective("allgather", key, timeout, stream, make_plan, t, out, concat)

    @overload
    def gather(
        self,
        t: ArrayOf[A],
        root: int = 0,
        *,
        out: None = None,
        concat: bool = False,
        **options: Unpack[Options],
    ) -> Future[A | None]: ...

    @overload
    def gather(
        self,
        t: object,
        root: int = 0,
        *,
        out: None = None,
        concat: bool = False,
        **options: Unpack[Options],
    ) -> Future[Any]: ...

    @overload
    def gather(
        self,
        t: object,
        root: int = 0,
        *,
        out: T | None,
        concat: bool = False,
        **options: Unpack[Options],
    ) -> Future[T | None]: ...

    def gather(
        self,
        t: Any,
        root: int = 0,
        *,
        out: Any = None,
        concat: bool = False,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Give the root all ranks' arrays, in rank order.

        Args:
            t: An array, of the same shape and dtype on every rank.
            root: The rank that gets them.
            out: As for `allgather`. Ignored off the root.
            concat: Join the arrays on dimension 0, instead of stacking them.
            key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
            timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Returns:
            A future of what `allgather` gives on the root, and of None elsewhere.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
                times out.
        """
        if future := self._offer("gather", root, t, concat, out, key, timeout, stream):
            return future
        make_plan = fixed_size.gather
        return self._collective("gather", key, timeout, stream, make_plan, t, root, out, concat)

    @overload
    def allgatherv(self, t: ArrayOf[A], **options: Unpack[Options]) -> Future[list[A]]: ...

    @overload
    def allgatherv(self, t: object, **options: Unpack[Options]) -> Future[list[Any]]: ...

    def allgatherv(
        self, t: Any, *, key: Key | None = None, timeout: float | None = None, stream: Any = None
    ) -> Future[list[Any]]:
        """List every rank's array, where their lengths differ.

        Args:
            t: An array. Its dtype, and all dimensions but the first, are the same on every rank.
            key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
            timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Returns:
            A future of a list of new arrays, in rank order.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
                times out.
        """
        if future := self._offer("allgatherv", None, t, None, None, key, timeout, stream):
            return future
        return self._collective("allgatherv", key, timeout, stream, variable_size.allgatherv, t)

    @overload
    def reduce_scatter(
        self, t: ArrayOf[A], op: Op = "sum", *, out: None = None, **options: Unpack[Options]
    ) -> Future[A]: ...

    @overload
    def reduce_scatter(
        self, t: object, op: Op = "sum", *, out: None = None, **options: Unpack[Options]
    ) -> Future[Any]: ...

    @overload
    def reduce_scatter(
        self, t: object, op: Op = "sum", *, out: T, **options: Unpack[Options]
    ) -> Future[T]: ...

    def reduce_scatter(
        self,
        t: Any,
        op: Op = "sum",
        *,
        out: Any = None,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Reduce ``t`` over all ranks, and give each its share of dimension 0.

        Args:
            t: An array whose dimension 0 divides among the ranks. It is not changed.
            op: "sum", "prod", "min", "max", "avg", "and", "or" or "xor", or a `ReduceOp`.
            out: An array for this rank's share.
            key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
            timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Returns:
            A future of ``out``, or of a new array.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
                times out.
        """
        if future := self._offer("reduce_scatter", None, t, op, out, key, timeout, stream):
            return future
        make_plan = fixed_size.reduce_scatter
        return self._collective("reduce_scatter", key, timeout, stream, make_plan, t, op, out)

    @overload
    def scatter(
        self,
        t: object = None,
        root: int = 0,
        *,
        out: None = None,
        like: ArrayOf[A],
        **options: Unpack[Options],
    ) -> Future[A]: ...

    @overload
    def scatter(
        self,
        t: object = None,
        root: int = 0,
        *,
        out: None = None,
        like: object = None,
        **options: Unpack[Options],
    ) -> Future[Any]: ...

    @overload
    def scatter(
        self,
        t: object = None,
        root: int = 0,
        *,
        out: T,
        like: object = None,
        **options: Unpack[Options],
    ) -> Future[T]: ...

    def scatter(
        self,
        t: Any = None,
        root: int = 0,
        *,
        out: Any = None,
        like: Any = None,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Give each rank its part of what the root has.

        Args:
            t: On the root, an array whose dimension 0 divides among the ranks, or a list with an
                array of any shape for each. Ignored elsewhere.
            root: The rank that has it.
            out: An array for this rank's part.
            like: An array of the library and device that new arrays are to have. By default the
                sender's.
            key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
            timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Returns:
            A future of ``out``, or of a new array.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
                times out.
        """
        # Other ranks' GPUs would wait for the match, which only a plan passes on at once.
        on_host = like is None and not self._info.gpu.note_caller()
        if on_host and (future := self._offer("scatter", root, t, None, out, key, timeout, stream)):
            return future
        make_plan = variable_size.scatter
        return self._collective("scatter", key, timeout, stream, make_plan, t, root, out, like)

    @overload
    def alltoall(
        self, t: ArrayOf[A], *, out: None = None, **options: Unpack[Options]
    ) -> Future[A]: ...

    @overload
    def alltoall(
        self, t: Sequence[ArrayOf[A]], *, out: None = None, **options: Unpack[Options]
    ) -> Future[list[A]]: ...

    @overload
    def alltoall(
        self, t: object, *, out: None = None, **options: Unpack[Options]
    ) -> Future[Any]: ...

    @overload
    def alltoall(self, t: object, *, out: T, **options: Unpack[Options]) -> Future[T]: ...

    def alltoall(
        self,
        t: Any,
        *,
        out: Any = None,
        key: Key | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Send part i of ``t`` to rank i, and get a part from each rank.

        Args:
            t: An array whose dimension 0 divides among the ranks, or a list with an array of any
                shape for each.
            out: Where the parts go: an array if ``t`` is one, and otherwise a list.
            key: Pairs the call with the other ranks' of that key. Without one, calls pair by order.
            timeout: Seconds for the ranks to meet. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Returns:
            A future of ``out``, or of a new array or list, in rank order.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
                times out.
        """
        if future := self._offer("alltoall", None, t, None, out, key, timeout, stream):
            return future
        make_plan = variable_size.alltoall if isinstance(t, list | tuple) else fixed_size.alltoall
        return self._collective("alltoall", key, timeout, stream, make_plan, t, out)
