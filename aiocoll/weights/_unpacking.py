"""The subscriber's side: from buckets to arrays that are laid out as ``like`` is."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocoll.weights._layout import Layout
from aiocoll.weights._plan import Bucket, Plan


class Template:
    """How ``like`` is laid out. It keeps none of its arrays. Make one for each subscriber.

    It takes some microseconds for each tensor, on any thread.

    Raises:
        TypeError, ValueError: A value cannot be received. The message names it.
    """

    layout: Layout

    def __init__(self, like: Mapping[str, Any]) -> None:
        raise NotImplementedError


class Assembly:
    """One update while it arrives at one rank of a replica. To abandon it, drop it.

    Make it, and call `unpack` and `finish`, on a worker thread, one call at a time. An update's
    memory serves a later one only when nothing refers to its arrays or to a `place` any more, so
    the caller has no buffers to swap.

    Args:
        stream: Keep no tensor once `unpack` has returned it, and make each only when it is needed.
    """

    def __init__(self, template: Template, plan: Plan, rank: int, *, stream: bool = False) -> None:
        raise NotImplementedError

    def place(self, bucket: Bucket) -> NDArray[np.uint8] | None:
        """The update's own memory, if the bucket can be received straight into it.

        It is quick, and for any thread. Those bytes stay as they came, so they can be passed on.
        """
        raise NotImplementedError

    def unpack(self, bucket: Bucket, data: NDArray[np.uint8]) -> list[tuple[str, Any]]:
        """Take in a bucket, and return the tensors that are now complete, with their names.

        Call it once for each bucket that has this rank among its destinations, in the plan's
        order. ``data`` starts with the bucket's bytes, and is free again on return. It may be the
        very array that `place` gave: then nothing is copied.
        """
        raise NotImplementedError

    def finish(self) -> list[tuple[str, Any]]:
        """After the last bucket, the tensors that `unpack` has not returned, such as empty ones."""
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        """After `finish`, the whole update in ``like``'s order. Not with ``stream``."""
        raise NotImplementedError
