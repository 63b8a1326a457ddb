"""All-to-alls in which some ranks give split sizes and others do not."""

from contextlib import suppress
from typing import Any

import torch

import aiocoll
from aiocoll.lowlevel import Promise, derive

_KEY = "aiocoll.torch/alltoall"


class Exchanges:
    """Starts one group's all-to-alls.

    aiocoll has a quick one for equal shares of an array, and one for lists, which first compares
    sizes. Gloo lets the two meet, and no rank knows which the others call. So each calls its own,
    and if that is the only mismatch, all call again with lists.
    """

    def __init__(self, group: aiocoll.Group) -> None:
        self._group = group
        # Done when the latest call has made its second try, or needs none. Second tries pair by
        # their order, so each waits for the one before.
        self._decided: Promise[None] = Promise()
        self._decided.set_result(None)

    def start(self, data: Any, out: Any, seconds: float, blocking: bool = False) -> Any:
        """``data`` and ``out`` are flat tensors, or lists of them.

        ``blocking`` says that the caller is about to wait, which saves a change of threads.
        """
        first = self._group.alltoall(data, out=out, timeout=seconds)
        even = isinstance(data, torch.Tensor)
        device = (data if even else data[0]).device
        if blocking and device.type == "cpu":
            with suppress(aiocoll.CollectiveError):
                first.wait()
                return first
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        last: Promise[aiocoll.Future[Any]] = Promise(first.withdraw)
        earlier, decided = self._decided, Promise[None]()
        self._decided = decided

        def again() -> Any:
            count = self._group.world_size
            parts, outs = (each.tensor_split(count) if even else each for each in (data, out))
            return self._group.alltoall(parts, out=outs, key=_KEY, timeout=seconds, stream=stream)

        def decide(_: object) -> None:
            try:
                future = again() if _forms_differ(first.exception()) else first
                future.add_done_callback(last.set_result)
            except Exception as error:
                last.set_exception(error, expected=True)
            decided.set_result(None)

        earlier.add_done_callback(lambda _: first.add_done_callback(decide))
        return derive([last], lambda futures: futures[0].result())


def _forms_differ(error: BaseException | None) -> bool:
    if not isinstance(error, aiocoll.MismatchError):
        return False
    calls = error.calls.values()
    with_lists = sum(call.startswith("alltoall(list of") for call in calls)
    return 0 < with_lists < len(calls) and all(call.startswith("alltoall(") for call in calls)
