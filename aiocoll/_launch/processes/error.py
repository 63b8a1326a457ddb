"""How `spawn` fails."""

from aiocoll._core.errors import CollectiveError


class SpawnError(CollectiveError):
    """A process of `spawn` failed, or could not start.

    ``rank`` raised, with the text ``traceback``, or its process ended with ``exit_code``.
    ``__cause__`` is the rank's exception, if it could be pickled.
    """

    def __init__(
        self,
        message: str,
        rank: int | None = None,
        traceback: str | None = None,
        exit_code: int | None = None,
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.traceback = traceback
        self.exit_code = exit_code
