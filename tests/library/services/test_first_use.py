"""A program that does not use anyio itself must not have its loop held while that loads."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, sys, threading
from aiocoll.testing import local_groups

class Spy:
    def find_spec(self, name, *_):
        if name == "anyio._backends._asyncio":
            print(threading.current_thread() is threading.main_thread())

async def handler(scope):
    pass

async def serve(group):
    async with group.serve(handler) as service:
        await service.call()

async def channel(group):
    async with group.channel(1 - group.rank) as end:
        await (end.receive() if group.rank else end.send(1))

async def main():
    async with local_groups(2, backend="shm") as groups:
        await asyncio.gather(*map(globals()[sys.argv[1]], groups))

sys.meta_path.insert(0, Spy())
asyncio.run(main())
"""


@pytest.mark.parametrize("use", ["channel", "serve"])
def test_anyio_is_loaded_off_the_loop(use):
    command = [sys.executable, "-c", PROGRAM, use]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (0, "False\n"), done.stderr
