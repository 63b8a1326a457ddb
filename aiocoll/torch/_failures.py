"""Keeps failures that are reported elsewhere out of the log."""

from typing import Any

from aiocoll import Future


def ignore_failure(future: Future[Any]) -> Future[Any]:
    future.add_done_callback(lambda done: done.exception())
    return future
