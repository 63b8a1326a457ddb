"""The ``aiocoll`` command. Each subcommand is a module that imports what is slow when it runs."""

import click

from aiocoll._cli.bench import bench
from aiocoll._cli.check import check
from aiocoll._cli.info import info
from aiocoll._cli.rendezvous import rendezvous
from aiocoll._cli.run import run
from aiocoll._cli.status import status
from aiocoll._cli.trace import trace
from aiocoll._core.errors import CollectiveError


class _Commands(click.Group):
    """Shows the library's errors, which already say what to do, without a traceback."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except (CollectiveError, ValueError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[bench, check, info, rendezvous, run, status, trace],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="aiocoll", message="%(package)s %(version)s")
def main() -> None:
    """Collective communication for async Python."""
