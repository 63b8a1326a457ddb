"""The publisher's side: from a state's arrays to buckets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocoll.weights._layout import Layout
from aiocoll.weights._plan import Bucket


class Snapshot:
    """The arrays of one `publish`, which are not copied, and the CUDA streams current at it.

    Make it in the call, on the caller's thread: that is quick. Its methods are for a worker thread.

    Raises:
        TypeError: ``state`` is no mapping.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def describe(self) -> Layout:
        """This rank's layout. Call it before `pack`. It is cheap enough for each publish.

        Raises:
            TypeError, ValueError: A value cannot be published. The message names it.
        """
        raise NotImplementedError

    def pack(self, bucket: Bucket, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The ``bucket.nbytes`` bytes to send, on the host, for a bucket whose source is this rank.

        They are the start of ``buffer``, or else a view of the state's own memory, which may be
        read-only. Several threads may pack at once.
        """
        raise NotImplementedError
