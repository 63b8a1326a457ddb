"""``aiocoll check``: run the conformance suite on a backend."""

import sys
import textwrap
import time
from collections import Counter

import click


@click.command()
@click.argument("backend")
@click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="Where the arrays are."
)
@click.option("--only", multiple=True, metavar="FEATURE", help="Check this one. May be repeated.")
@click.option(
    "--launcher", metavar="COMMAND", help="What starts the processes, such as 'mpirun -n {n}'."
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=30,
    metavar="SECONDS",
    help="How long one step may take before it counts as a hang.",
)
def check(
    backend: str, device: str, only: tuple[str, ...], launcher: str | None, timeout: float
) -> None:
    """Check, feature by feature, that a backend keeps aiocoll's promises."""
    from importlib.util import find_spec
    from unittest import SkipTest

    from aiocoll.testing import Conformance

    known = Conformance.FEATURES
    if unknown := [name for name in only if name not in known]:
        raise click.UsageError(f"There is no feature {unknown[0]!r}. Choose: {', '.join(known)}.")
    verdicts: Counter[str] = Counter()
    with Conformance(backend, device=device, launcher=launcher, timeout=timeout) as suite:
        for feature in (name for name in known if name in only or not only):
            start, verdict, detail = time.monotonic(), "passed", ""
            try:
                suite.check(feature)
            except SkipTest as skip:
                verdict, detail = "skipped", str(skip)
            except AssertionError as failure:
                verdict, detail = "FAILED", str(failure)
            verdicts[verdict] += 1
            click.echo(f"{feature:<18}{verdict:<8}{time.monotonic() - start:5.1f} s")
            if detail:
                click.echo(textwrap.indent(detail, "    "))
    click.echo(f"{backend}: {', '.join(f'{n} {name.lower()}' for name, n in verdicts.items())}")
    if find_spec("ml_dtypes") is None:
        click.echo("bfloat16 and float8 were left out: install ml_dtypes to check them.")
    sys.exit(1 if verdicts["FAILED"] else 0)
