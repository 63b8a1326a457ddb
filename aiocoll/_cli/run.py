"""``aiocoll run``: start the ranks of a job."""

import os
import sys

import click

from aiocoll._cli._supervisor import GRACE_SECONDS, launch
from aiocoll._core.limits import MAX_RANKS
from aiocoll._launch.processes.start import rank_variables


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "--ranks",
    type=click.IntRange(1, MAX_RANKS),
    required=True,
    metavar="N",
    help="Ranks to start on this host.",
)
@click.option("-m", "--module", is_flag=True, help="SCRIPT names a module, as with python -m.")
@click.option(
    "--nodes", type=click.IntRange(min=1), default=1, metavar="N", help="Hosts in the job."
)
@click.option(
    "--node-rank", type=click.IntRange(min=0), metavar="I", help="Which host this is, from 0."
)
@click.option("--address", metavar="ADDRESS", help="Where the ranks meet: host:port of node 0.")
@click.option(
    "--grace",
    type=click.FloatRange(min=0),
    default=GRACE_SECONDS,
    metavar="SECONDS",
    help="How long ranks that were told to stop have before they are killed.",
)
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    ranks: int,
    module: bool,
    nodes: int,
    node_rank: int | None,
    address: str | None,
    grace: float,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run a Python script as the ranks of one job.

    Everything after SCRIPT goes to the script. The first rank to fail stops the others and gives
    the exit code.
    """
    if address is not None and not (address := address.strip()):
        raise click.UsageError("--address is empty.")
    if ranks * nodes > MAX_RANKS:
        raise click.UsageError(f"{nodes} nodes of {ranks} ranks pass the limit of {MAX_RANKS}.")
    if node_rank is not None and node_rank >= nodes:
        raise click.UsageError(f"--node-rank {node_rank} must be below --nodes, which is {nodes}.")
    if nodes > 1 and node_rank is None:
        raise click.UsageError(f"--nodes {nodes} needs --node-rank, from 0 to {nodes - 1}.")
    if nodes > 1 and address is None:
        raise click.UsageError(f"--nodes {nodes} needs --address, the host:port of node 0.")
    if not module and not os.path.exists(script):
        raise click.UsageError(f"There is no script {script!r}. To run a module, use -m.")
    places = [rank_variables(local, ranks, node_rank or 0, nodes) for local in range(ranks)]
    command = [sys.executable, "-m" if module else "--", script, *args]
    sys.exit(launch(command, places, address, grace))
