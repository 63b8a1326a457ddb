"""Waits that end, so that a hang fails its test."""

import time

# Only a hang takes this long.
PATIENCE = 30


def results(futures):
    """Start every rank's operation, and only then wait."""
    return [future.wait(PATIENCE) for future in list(futures)]


def eventually(condition):
    """Whether the condition comes to hold."""
    end = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(0.002)
    return True
