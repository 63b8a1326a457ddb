"""Waits that end, so that a hang fails its test."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# Only a hang takes this long.
PATIENCE = 30


def results(futures):
    """Start every rank's operation, and only then wait."""
    return [future.wait(PATIENCE) for future in list(futures)]


def failure(future, kind=Exception):
    """Wait for a future, and return its error or None. An error of another kind is raised."""
    try:
        future.wait(PATIENCE)
    except kind as error:
        if not hasattr(future, "done") or future.done():
            return error
        raise
    return None


def raised(future, kind):
    """As `failure`, for a future that must fail."""
    error = failure(future, kind)
    assert error is not None, f"it did not raise {kind}"
    return error


def eventually(condition):
    """Whether the condition comes to hold."""
    end = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(0.002)
    return True


def in_threads(function, items):
    """The function's result for each item, from a thread for each."""
    items = list(items)
    pool = ThreadPoolExecutor(len(items))
    try:
        return list(pool.map(function, items, timeout=2 * PATIENCE))
    finally:
        pool.shutdown(wait=False)


def assert_usable(groups):
    arrays = results(group.allreduce(np.full(3, group.rank + 1)) for group in groups)
    assert [each.tolist() for each in arrays] == [[sum(range(len(groups) + 1))] * 3] * len(groups)
