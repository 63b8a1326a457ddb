"""``aiocoll info``: what is installed, which backends can run, and what a join would find."""

import platform

import click

import aiocoll
from aiocoll._cli._table import print_table
from aiocoll._launch.environment import discover

_PACKAGES = ("numpy", "anyio", "pyzmq", "msgspec", "torch", "trio", "uvloop")


@click.command()
def info() -> None:
    """Show versions, what join() would discover, and why each backend can or cannot run here."""
    from importlib import metadata

    click.echo(f"aiocoll {aiocoll.__version__}")
    click.echo(f"Python {platform.python_version()} on {platform.platform()}")
    installed = [
        f"{name} {found.version}"
        for name in _PACKAGES
        if (found := next(iter(metadata.distributions(name=name)), None))
    ]
    click.echo(", ".join(installed) + "\n")
    _show_discovery()
    click.echo()
    print_table(
        ["backend", "available", "devices", "reason"],
        (
            [name, "yes" if it.available else "no", ", ".join(sorted(it.devices)), it.reason or ""]
            for name, it in sorted(aiocoll.backends().items())
        ),
    )


def _show_discovery() -> None:
    try:
        place = discover()
    except (aiocoll.RendezvousError, ValueError) as error:
        click.echo(f"join() would fail: {error}")
        return
    later = "made by rank 0" if place.store else "none"
    values = {"rank": place.rank, "world size": place.world_size, "address": place.address or later}
    rows = [[part, str(it), place.origins.get(part, "default")] for part, it in values.items()]
    made = (
        ["made if across hosts", place.origins["address"]] if place.store else ["none", "default"]
    )
    rows.append(["token", "set", "AIOCOLL_TOKEN"] if place.token else ["token", *made])
    print_table(["join()", "value", "from"], rows)
