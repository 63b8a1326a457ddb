import numpy as np


def strided(value, size=200_000):
    """An array that is packed on a worker thread."""
    return np.full(2 * size, float(value))[::2]
