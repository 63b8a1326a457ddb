import numpy as np
from ports import free_port, is_listening  # noqa: F401
from waiting import PATIENCE, assert_usable, eventually, failure, in_threads, results  # noqa: F401


def strided(value, size=200_000):
    """An array that is packed on a worker thread."""
    return np.full(2 * size, float(value))[::2]
