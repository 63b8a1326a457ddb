"""`Service`: a handler that runs on every rank, once for each call."""

from typing import TYPE_CHECKING, Generic, TypeVar, TypeVarTuple

if TYPE_CHECKING:
    from aiocoll._api.services.requests import Requests

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Service(Generic[*Arguments, T]):
    """What ``async with group.serve(handler)`` gives. It is for the tasks of that event loop."""

    def __init__(self, requests: "Requests") -> None:
        self._requests = requests

    def __repr__(self) -> str:
        return f"<aiocoll.Service: {self._requests.label}>"

    async def call(self, *args: *Arguments, timeout: float | None = None) -> T:
        """Run ``handler(scope, *args)`` on every rank, and then give this rank's result.

        Any rank may call, from any number of tasks. A cancellation, the deadline, or an exception
        on any rank ends this call on every rank, and no other call. A frozen rank delays that here
        by 0.5 s at most, unless an unfinished operation uses an array among ``args``.

        Args:
            args: Objects, as for `Group.send_object`. The handler gets these very values on this
                rank, and copies on the others.
            timeout: Seconds for the whole call, with any wait for the service's ``limit``.

        Raises:
            RemoteError: The handler raised on another rank. On this one, its exception is raised.
            CollectiveTimeout: The deadline passed. Its ``ranks`` are those that were waited for.
            PeerLostError: A rank was lost, which also ends the block.
            WithdrawnError: The block was cancelled on some rank, or has failed on this one.
            TypeError: An argument cannot be sent. No rank has run the handler.
            RuntimeError: The block has ended.
        """
        result: T = await self._requests.call(args, timeout)
        return result
