"""`Messages`: sends and receives."""

from typing import Any, Unpack, overload

from aiocoll._api.base_communicator import BaseCommunicator
from aiocoll._api.hints import A, ArrayOf, Key, MessageOptions, T
from aiocoll._core.call_keys import encode_key
from aiocoll._core.future import Future
from aiocoll._ops import p2p
from aiocoll._ops.operands import Operands


class Messages(BaseCommunicator):
    """The part of `Communicator` that involves only two ranks."""

    def send(
        self, t: Any, dst: int, *, tag: Key = 0, timeout: float | None = None, stream: Any = None
    ) -> Future[None]:
        """Send an array, or a list or dict of arrays, to one rank.

        The future resolves once a receive has taken it. So to exchange, start both calls before
        awaiting either.

        Args:
            t: An array, or a list or dict of them, which is one message. A dict's keys are str or
                int. The arrays belong to the call until that is done.
            dst: The rank to send to.
            tag: Only a send and a receive with the same tag meet. Those meet in order.
            timeout: Seconds for the other end to come. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
                times out.

        Example::

            sent, coming = group.send(x, right), group.recv(left)
            await sent
            y = await coming
        """
        if future := self._offer("send", dst, t, None, None, tag, timeout, stream):
            return future
        dst, key = self._peer(dst, "dst"), encode_key(tag, "tag")
        operands = Operands(self._info, stream)
        return self._start("send", key, dst, p2p.send(operands, t, dst), timeout, operands)

    @overload
    def recv(
        self,
        src: int | None,
        *,
        out: None = None,
        like: ArrayOf[A],
        **options: Unpack[MessageOptions],
    ) -> Future[A]: ...

    @overload
    def recv(
        self,
        src: int | None,
        *,
        out: None = None,
        like: object = None,
        **options: Unpack[MessageOptions],
    ) -> Future[Any]: ...

    @overload
    def recv(
        self, src: int | None, *, out: T, like: object = None, **options: Unpack[MessageOptions]
    ) -> Future[T]: ...

    def recv(
        self,
        src: int | None,
        *,
        tag: Key = 0,
        out: Any = None,
        like: Any = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Take the next array, or list or dict of arrays, that a rank sends.

        Cancelling the task that awaits it withdraws it.

        Args:
            src: The rank to take from, or None for any. The future's ``source`` then tells which.
            tag: Only a send and a receive with the same tag meet. Those meet in order.
            out: Where it goes: an array of the sender's shape and dtype, or a list or dict of them.
            like: An array of the library and device that new arrays are to have. By default the
                sender's.
            timeout: Seconds for the other end to come. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Returns:
            A future of ``out``, or of new arrays, arranged as the sender had them.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
                times out.
        """
        # Other ranks' GPUs would wait for the match, which only a plan passes on at once.
        on_host = like is None and (out is not None or not self._info.gpu.note_caller())
        if on_host and (future := self._offer("recv", src, None, None, out, tag, timeout, stream)):
            return future
        src, key = None if src is None else self._peer(src, "src"), encode_key(tag, "tag")
        operands = Operands(self._info, stream)
        plan = p2p.recv(operands, src, out, like)
        return self._start("recv", key, src, plan, timeout, operands)

    def send_object(
        self, o: Any, dst: int, *, tag: Key = 0, timeout: float | None = None, stream: Any = None
    ) -> Future[None]:
        """Send an object to one rank. The future resolves once a receive has taken it.

        Args:
            o: None, numbers, str, bytes, lists, tuples, dicts, sets, dates and times, UUIDs,
                decimals, arrays and the types given to `register_type`, nested. Nothing is pickled.
                Apart from its arrays, it may be changed once the call returns.
            dst: The rank to send to.
            tag: Only a send and a receive with the same tag meet. Those meet in order.
            timeout: Seconds for the other end to come. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, or it is withdrawn or
                times out.
        """
        if future := self._offer("send_object", dst, o, None, None, tag, timeout, stream):
            return future
        dst, key = self._peer(dst, "dst"), encode_key(tag, "tag")
        operands = Operands(self._info, stream)
        plan = p2p.send_object(operands, o, dst)
        return self._start("send_object", key, dst, plan, timeout, operands)

    def recv_object(
        self,
        src: int | None,
        *,
        tag: Key = 0,
        like: Any = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Future[Any]:
        """Take the next object that a rank sends.

        Cancelling the task that awaits it withdraws it, and loses no object.

        Args:
            src: The rank to take from, or None for any. The future's ``source`` then tells which.
            tag: Only a send and a receive with the same tag meet. Those meet in order.
            like: An array of the library and device that new arrays are to have. By default the
                sender's.
            timeout: Seconds for the other end to come. None takes the group's ``op_timeout``.
            stream: The CUDA stream whose work it follows. By default the library's current one.

        Returns:
            A future of the object.

        Raises:
            TypeError, ValueError: At the call, for a bad argument.
            CollectiveError: From the future, if ranks disagree, one is lost, it is withdrawn or
                times out, or a type is not registered here.
        """
        kind = "recv_object"
        if like is None and (
            future := self._offer_for_objects(kind, src, None, tag, timeout, stream)
        ):
            return future
        src, key = None if src is None else self._peer(src, "src"), encode_key(tag, "tag")
        operands = Operands(self._info, stream)
        plan = p2p.recv_object(operands, src, like)
        return self._start(kind, key, src, plan, timeout, operands)
