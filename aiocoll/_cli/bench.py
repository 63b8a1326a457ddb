"""``aiocoll bench``: latency and bandwidth against size."""

import asyncio
import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

import aiocoll
from aiocoll._cli._plot import check_can_draw, draw
from aiocoll._cli._sizes import format_size, parse_size
from aiocoll._cli._supervisor import launch
from aiocoll._cli._table import print_table
from aiocoll._core.limits import MAX_RANKS
from aiocoll._launch.processes.start import rank_variables

if TYPE_CHECKING:
    from aiocoll._cli._sweep import Measurement, Sweep

OPERATIONS = ["allreduce", "broadcast", "reduce", "allgather", "allgatherv", "gather", "scatter"]
OPERATIONS += ["reduce_scatter", "alltoall", "sendrecv", "barrier"]
_REDUCTIONS = list(map(str, aiocoll.ReduceOp))
_DEFAULT_RANKS = 2


@click.command()
@click.argument(
    "operation",
    type=click.Choice(OPERATIONS, case_sensitive=False),
    default="allreduce",
    metavar="[OPERATION]",
)
@click.option(
    "-n",
    "--ranks",
    type=click.IntRange(1, MAX_RANKS),
    metavar="N",
    help=f"Ranks to start. By default, join the launcher's job, or start {_DEFAULT_RANKS}.",
)
@click.option("--backend", default="auto", metavar="NAME", help="One that `aiocoll info` lists.")
@click.option("--dtype", default="float32", metavar="NAME")
@click.option("--op", type=click.Choice(_REDUCTIONS, case_sensitive=False), default="sum")
@click.option("-b", "--min-size", type=parse_size, default="8", metavar="SIZE")
@click.option("-e", "--max-size", type=parse_size, default="32MiB", metavar="SIZE")
@click.option(
    "-f", "--factor", type=click.IntRange(min=2), default=4, metavar="N", help="Step of the sweep."
)
@click.option("--sizes", metavar="SIZE,...", help="These sizes, such as 64K,1MiB, and no sweep.")
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=0.2,
    metavar="SECONDS",
    help="Time spent on each size.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option(
    "--plot",
    type=Path,
    metavar="FILE",
    help="Also draw latency and bandwidth into this .png, .svg or .pdf. Needs matplotlib.",
)
def bench(
    operation: str,
    ranks: int | None,
    backend: str,
    dtype: str,
    op: str,
    min_size: int,
    max_size: int,
    factor: int,
    sizes: str | None,
    seconds: float,
    as_json: bool,
    plot: Path | None,
) -> None:
    """Time an operation over a range of sizes, and check its results.

    OPERATION is allreduce (the default), broadcast, reduce, allgather, allgatherv, gather, scatter,
    reduce_scatter, alltoall, sendrecv or barrier.
    """
    from aiocoll._cli._sweep import Sweep

    if sizes is not None:
        chosen = [parse_size(size) for size in sizes.split(",")]
    elif min_size > max_size:
        raise click.UsageError(f"--min-size is above --max-size, {format_size(max_size)}.")
    else:
        chosen = [min_size]
        while (following := max(1, chosen[-1] * factor)) <= max_size:
            chosen.append(following)
    if plot is not None and (operation == "barrier" or not any(chosen)):
        raise ValueError("--plot draws against size, so it needs a size above 0")
    sweep = Sweep(operation, dtype, op, chosen, seconds)

    if asyncio.run(_take_part(sweep, backend, ranks, as_json, plot)):
        return
    command = [sys.executable, "-m", "aiocoll", "bench", operation, f"--backend={backend}"]
    command += [f"--dtype={dtype}", f"--op={op}", f"--sizes={','.join(map(str, chosen))}"]
    command += [f"--seconds={seconds}", *(["--json"] if as_json else [])]
    command += [f"--plot={plot}"] if plot else []
    ranks = ranks or _DEFAULT_RANKS
    sys.exit(launch(command, [rank_variables(rank, ranks) for rank in range(ranks)], tag=False))


async def _take_part(
    sweep: "Sweep", backend: str, ranks: int | None, as_json: bool, plot: Path | None
) -> bool:
    """Run the sweep as one rank, or return ``False`` if the ranks have yet to be started."""
    rank, size = (None, None) if ranks is None else (0, 1)
    async with aiocoll.join("aiocoll-bench", rank=rank, world_size=size, backend=backend) as group:
        # Alone, this reports a bad backend, dtype or op once, instead of once for each rank.
        await sweep.check_arguments(group)
        ready = plot is None or await group.broadcast_object(group.rank == 0 and _can_draw(plot))
        if ready and group.world_size == 1 and ranks != 1:
            return False
        rows, backend = await sweep.run(group) if ready else [], group.backends["cpu"]
    # Only after closing: an abort could fail a peer that has yet to hear of the refusal.
    if not ready:
        raise click.exceptions.Exit(1)
    if group.rank != 0:
        return True
    what = {"operation": sweep.name, "op": sweep.op, "dtype": sweep.dtype.name}
    title = " ".join(filter(None, what.values()))
    title += f", world size {group.world_size}, backend {backend}"
    if as_json:
        report = {**what, "backend": backend, "world_size": group.world_size, "results": rows}
        click.echo(json.dumps(report, indent=2, default=dataclasses.asdict))
    else:
        click.echo(f"{title}\n")
        header = ["size", "count", "latency (us)", "algbw (GB/s)", "busbw (GB/s)", "wrong"]
        print_table(header, map(_cells, rows), numeric=True)
    if plot is not None:
        draw(plot, {title: {backend: {row.bytes: row.latency_us for row in rows}}})
    if wrong := [format_size(row.bytes) for row in rows if row.wrong]:
        raise click.ClickException(f"{sweep.name} was wrong at {', '.join(wrong)}")
    return True


def _can_draw(plot: Path) -> bool:
    """Only rank 0 draws, so only its host needs the folder and matplotlib."""
    try:
        check_can_draw(plot)
    except ValueError as error:
        click.ClickException(str(error)).show()
        return False
    return True


def _cells(row: "Measurement") -> list[str]:
    figures = f"{row.latency_us:,.2f}", f"{row.algbw_gb_s:.3f}", f"{row.busbw_gb_s:.3f}"
    return [format_size(row.bytes), str(row.count), *figures, str(row.wrong)]
