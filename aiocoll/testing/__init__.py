"""Tools for testing code that uses aiocoll, and backends."""

import typing

from aiocoll.testing._local import LocalGroups, local_groups
from aiocoll.testing._pytest.fixtures import distributed_fixture
from aiocoll.testing._ranks import Ranks

__all__ = ["Conformance", "LocalGroups", "Ranks", "distributed_fixture", "local_groups"]

if typing.TYPE_CHECKING:
    from aiocoll.testing._conformance.suite import Conformance
else:

    def __getattr__(name: str) -> object:
        # The suite loads ml_dtypes, which is slow, and every rank of a test imports this package.
        if name != "Conformance":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from aiocoll.testing._conformance.suite import Conformance

        globals()[name] = Conformance
        return Conformance
