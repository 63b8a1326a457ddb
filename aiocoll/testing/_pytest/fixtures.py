"""Fixtures that run on ranks of their own. Importing this does not import pytest."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal


def distributed_fixture(
    world_size: int,
    *,
    scope: Literal["function", "class", "module", "package", "session"] = "function",
    **options: Any,
) -> Callable[[Callable[..., Any]], Any]:
    """Make a pytest fixture of a plain or async function that runs on ``world_size`` ranks.

    The function may ask for ``group`` and for other fixtures, and must not yield. The fixture's
    value is the list of what the ranks returned.

    Args:
        world_size: How many ranks.
        scope: As for ``pytest.fixture``.
        options: Those of the ``world_size`` marker: ``timeout``, ``env``, ``join``, and arguments
            for `aiocoll.join`.

    Example::

        @distributed_fixture(2)
        def ranks(group):
            return group.rank
    """
    import pytest

    from aiocoll.testing._pytest.running import Options, run_fixture

    if callable(world_size):
        raise TypeError("distributed_fixture needs a world size: write @distributed_fixture(2)")
    parsed = Options(world_size, options)

    def decorate(function: Callable[..., Any]) -> Any:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"the distributed fixture {function.__name__!r} cannot yield, since its ranks end "
                "before the test starts. Return instead, and clean up in an ordinary fixture"
            )
        wanted = inspect.signature(function).parameters

        @functools.wraps(function)
        def fixture(*instance: object, request: pytest.FixtureRequest, **values: Any) -> list[Any]:
            if "request" in wanted:
                values["request"] = request
            values.update(zip(wanted, instance, strict=False))
            return run_fixture(request, function, values, wanted.keys() & {"group"}, parsed)

        asked = [each for name, each in wanted.items() if name not in ("group", "request")]
        asked.append(inspect.Parameter("request", inspect.Parameter.KEYWORD_ONLY))
        fixture.__signature__ = inspect.Signature(asked)  # type: ignore[attr-defined]
        return pytest.fixture(scope=scope)(fixture)

    return decorate
