"""``aiocoll rendezvous``: a meeting point that belongs to no rank."""

import contextlib
import os
import signal

import click

from aiocoll._control import serve_rendezvous
from aiocoll._launch.environment import token_in


@click.command()
@click.argument("address", default="tcp://127.0.0.1:0")
def rendezvous(address: str) -> None:
    """Introduce ranks to each other at ADDRESS until stopped.

    Prints the address once it is listening; port 0, the default, picks a free one. The token is
    read from AIOCOLL_TOKEN.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    token = token_in(os.environ)
    with contextlib.suppress(KeyboardInterrupt):
        serve_rendezvous(address, click.echo, token)
