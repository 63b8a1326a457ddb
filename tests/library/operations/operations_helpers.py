"""Ways to make a call, and to finish it."""

import asyncio
import collections

import numpy as np
import pytest
from waiting import PATIENCE

on_an_engine_too = pytest.mark.parametrize("backend", ["shm", "socket"], indirect=True)
# The fast path takes only an int or a float for a timeout.
PLANNED = {"timeout": np.float32(PATIENCE)}


def by_awaiting(futures):
    """All ranks have called, so that nearly every `await` is one that native code ends."""

    async def main():
        return [await future for future in futures]

    return asyncio.run(main())


Point = collections.namedtuple("Point", "x y")


def records(n):
    return [{"id": i, "name": "é", "at": Point(0.5, -i), "tags": [None, b""]} for i in range(n)]
