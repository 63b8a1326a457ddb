"""Work for the last moment before the interpreter finalizes."""

import atexit
from collections.abc import Callable


class _CalledWhenDropped:
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __del__(self) -> None:
        self._function()


def after_exit_handlers(function: Callable[[], None]) -> None:
    """atexit drops its handlers' arguments after the last has run."""
    atexit.register(lambda _: None, _CalledWhenDropped(function))
