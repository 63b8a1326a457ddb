"""Waits that end, so that a hang fails its test."""

import asyncio
import gc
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


def has_ended(join):
    try:
        join.wait(0)
    except Exception as error:
        return type(error) is not TimeoutError
    return True


def cancel_waits(awaitables, meanwhile=lambda: None):
    """Cancel a task that awaits each, after ``meanwhile()``, which holds their loop. Gives them."""

    async def main():
        tasks = list(map(asyncio.ensure_future, awaitables))
        await asyncio.sleep(0)
        meanwhile()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        return tasks

    return asyncio.run(main())


def give_up(joins):
    """Stop those that are under way. In a thread, since the test's may belong to an event loop."""
    in_threads(cancel_waits, [[join for join in joins if not has_ended(join)]])


async def piles_up(step):
    """Whether each ``await step()`` leaves objects behind."""
    counts = []
    for times in 5, 100:
        for _ in range(times):
            await step()
        gc.collect()
        counts.append(len(gc.get_objects()))
    return counts[1] - counts[0] >= 100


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
