"""``aiocoll status``: the groups at a rendezvous, and who waits for whom."""

import dataclasses
import json
import math
import os
from collections.abc import Iterator

import click

from aiocoll._control import Status, parse_address, query_status
from aiocoll._control.labels import legend
from aiocoll._core import reactor
from aiocoll._core.errors import name_ranks
from aiocoll._launch.environment import token_in

_ABSENCES = {"silent": "no answer", "closed": "closed", "lost": "lost"}


@click.command()
@click.argument("address")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
@click.option(
    "--timeout",
    type=float,
    default=2.0,
    metavar="SECONDS",
    help="How long the rendezvous, and each rank, gets to answer.",
)
def status(address: str, as_json: bool, timeout: float) -> None:
    """Show the groups at the rendezvous at ADDRESS, and who waits for whom.

    The token is read from AIOCOLL_TOKEN.
    """
    if not 0 < timeout < math.inf:
        raise click.BadParameter("give a number of seconds above zero", param_hint="--timeout")
    token = token_in(os.environ)
    found = reactor.spawn(query_status(parse_address(address), token, timeout)).result()
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        click.echo("\n".join(_lines(found)) or "no groups")


def _lines(found: Status) -> Iterator[str]:
    for group in found.groups:
        labels = [each.label for each in group.ranks]
        everyone = legend(range(group.world_size), labels)
        yield f"group {group.name!r}: {_count(group.world_size)}{everyone}"
        for each in group.ranks:
            for wait in each.waits:
                whom = f" for {name_ranks(wait.ranks)}" if wait.ranks else ""
                what = f"{wait.operation} has waited {wait.seconds:.1f} s{whom}"
                yield f"  rank {each.rank}: {what}{legend(wait.ranks, labels)}"
        for state, words in _ABSENCES.items():
            if ranks := [each.rank for each in group.ranks if each.state == state]:
                yield f"  {name_ranks(ranks)}: {words}{legend(ranks, labels)}"
    for forming in found.forming:
        size, missing = _count(forming.world_size), name_ranks(forming.missing)
        yield f"group {forming.name!r}: forming, {size}, waiting for {missing}"
    for name, count in sorted(found.joiners.items()):
        yield f"group {name!r}: {count} waiting to join"


def _count(size: int) -> str:
    return "1 rank" if size == 1 else f"{size} ranks"
