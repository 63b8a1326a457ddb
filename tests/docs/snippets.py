"""The manual's code blocks, and the ways in which a page's set-up runs them."""

import ast
import asyncio
import contextlib
import dataclasses
import inspect
import io
import os
import re
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import aiocoll

ROOT = Path(__file__).parents[2]
MANUAL = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")])
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
NOT_PROGRAMS = {"text", "console", "toml"}


@dataclasses.dataclass(frozen=True)
class Block:
    path: Path
    line: int
    text: str

    def __str__(self):
        return f"{self.path.name}:{self.line}"

    def replacing(self, replacements):
        """This block with other text in places, such as an address that is the test's own."""
        text = self.text
        for old, new in replacements.items():
            assert old in text, f"{self} no longer has {old!r}"
            text = text.replace(old, str(new))
        return dataclasses.replace(self, text=text)

    def without(self, *markers):
        """This block less the lines that have one of the markers."""
        lines = self.text.splitlines(keepends=True)
        dropped = [line for line in lines if any(marker in line for marker in markers)]
        assert all(marker in self.text for marker in markers), f"{self} lacks one of {markers}"
        return self.replacing(dict.fromkeys(dropped, "\n"))

    def run(self, **given):
        """Execute Python with these names, `aiocoll` and `np`.

        The result has the block's variables, and its output as ``printed``. If the block has an
        ``await``, ``async with`` or ``async for`` outside a function, await the result.
        """
        names = {"__name__": "__main__", "aiocoll": aiocoll, "np": np, **given}
        printed = io.StringIO()
        names.setdefault("print", lambda *values: print(*values, file=printed))
        source = "\n" * self.line + self.text  # A traceback then shows the page's own lines.
        code = compile(source, self.path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        running = eval(code, names)

        def result():
            return SimpleNamespace(**names, printed=printed.getvalue())

        async def finish():
            await running
            return result()

        return finish() if running else result()

    def shell(self, folder, **variables):
        """Run it with ``sh -e`` in the folder, which is also its home. Returns its output."""
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {**os.environ, "PATH": path, "HOME": str(folder), **variables}
        options = {"cwd": folder, "env": env, "stdin": subprocess.DEVNULL, "timeout": 100}
        done = subprocess.run(["sh", "-ec", self.text], capture_output=True, text=True, **options)
        assert done.returncode == 0, f"{self} failed:\n{done.stdout}{done.stderr}"
        return done.stdout


def blocks_of(path):
    """The blocks of a page that are programs."""
    text = path.read_text()
    return [
        Block(path, text.count("\n", 0, found.start()) + 1, textwrap.dedent(found[3]))
        for found in FENCED.finditer(text)
        if found[2] not in NOT_PROGRAMS
    ]


@dataclasses.dataclass(frozen=True)
class Job:
    """What the snippets that share a job have in common."""

    ranks: int = 2
    torch: bool = False
    gpus: int = 0
    name: str = ""  # Snippets that leave a process changed take a job of their own by naming it.

    def __str__(self):
        kinds = ["torch"] * self.torch + ["gpu"] * bool(self.gpus) + [self.name] * bool(self.name)
        return "-".join([f"{self.ranks}ranks", *kinds])


class Page:
    """How each block of one page is run. A marker is text that only one of its blocks has."""

    def __init__(self, path):
        self.path = ROOT / path
        self.markers = []
        self.jobs = defaultdict(list)
        self.local = []

    def block(self, marker):
        found = [block for block in blocks_of(self.path) if marker in block.text]
        assert len(found) == 1, f"{len(found)} blocks of {self.path.name} have {marker!r}"
        return found[0]

    def on_ranks(self, marker, *others, **job):
        """Decorates a set-up that every rank of a `Job` calls. It runs the ``others`` too."""
        self.markers += others
        return self._adding(marker, self.jobs[Job(**job)])

    def in_test(self, marker, *others):
        """Decorates a set-up that the test's own process calls. It runs the ``others`` too."""
        self.markers += others
        return self._adding(marker, self.local)

    def cannot_run(self, marker, reason):
        assert reason
        self.markers.append(marker)

    def _adding(self, marker, setups):
        def add(setup):
            self.markers.append(marker)
            setups.append((marker, setup))
            return setup

        return add


def run_on_rank(snippets, folder):
    # This group keeps the rendezvous up, and one snippet's joins apart from the next one's.
    with aiocoll.join("snippets") as everyone:
        for number, (block, setup) in enumerate(snippets):
            (own := folder / str(number)).mkdir(exist_ok=True)
            os.chdir(own)
            wanted = inspect.signature(setup).parameters
            given = {"block": block, "rank": everyone.rank, "folder": own}
            given["address"] = f"ipc://{Path(os.environ['SNIPPET_SOCKETS'], str(number))}"
            with contextlib.ExitStack() as stack:
                if "group" in wanted:
                    given["group"] = stack.enter_context(aiocoll.join())
                outcome = setup(**{name: given[name] for name in wanted})
                if inspect.iscoroutine(outcome):
                    asyncio.run(outcome)
                everyone.barrier().wait()
            aiocoll.destroy_group().wait()
            everyone.barrier().wait()
