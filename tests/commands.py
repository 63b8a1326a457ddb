"""The ``aiocoll`` command, run in this process."""

import json
import re
from unittest import mock

from click.testing import CliRunner
from waiting import PATIENCE

from aiocoll.__main__ import main


def invoke(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), **options)


def status(address, token=None):
    """What ``aiocoll status --json`` prints, or None if no rendezvous answers."""
    done = invoke("status", address, "--json", "--timeout", PATIENCE, env={"AIOCOLL_TOKEN": token})
    if done.exit_code:
        assert "cannot get the status" in done.output, done.exception
        return None
    return json.loads(done.stdout)


def info(variables):
    """What ``aiocoll info`` prints, less the packages and backends, which are slow to find."""
    with (
        mock.patch("importlib.metadata.distributions", return_value=()),
        mock.patch("aiocoll.backends", dict),
    ):
        done = invoke("info", env=variables, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def discovered(variables):
    """The rank, world size and address that ``aiocoll info`` says a join would take."""
    shown = info(variables)
    values = re.findall(r"(?m)^(?:rank|world size|address) +(.+?)  ", shown)
    assert len(values) == 3, shown
    return int(values[0]), int(values[1]), values[2]
