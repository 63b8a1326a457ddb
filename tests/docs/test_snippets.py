"""Runs the code blocks of the READMEs and docs/.

Each page has a set-up file, pages/NAME.py, with a `Page`. That names each block by a marker, which
is any text that only this block has, and supplies what the block takes for granted:

    page = Page("docs/guide.md")

    @page.on_ranks("compute()")                  # or (..., ranks=3, torch=True, gpus=2, name="own")
    async def overlap(block, group):             # plain, if the block starts a loop or needs none
        after = await block.run(group=group, gradients=[np.ones(2)], compute=list)
        assert after.pending.done()

    @page.in_test("aiocoll run -n 4")            # for shell commands, pytest files and `spawn`
    def launch(block, tmp_path):                 # any fixture, such as pytester
        assert "rank 3" in block.without("srun").shell(tmp_path)

    page.cannot_run("#SBATCH", "It needs Slurm")

A page's `on_ranks` set-ups with equal options share one job of forked ranks, and run in order. Each
may ask for `block`, `rank`, `group` (a new default group), `folder` (an empty one that the ranks
share, and are in) and `address` (a free one). A bare `aiocoll.join()` finds the other ranks. With
``gpus``, they run on the simulator. Put an address of the test's in place of any that a block
names, with `block.replacing`. A set-up that needs further blocks lists their markers after its
own, and gets them from `page.block`. Blocks of text, console output and TOML are not programs.
"""

import importlib
import inspect
import tempfile
from pathlib import Path

import pytest
from forking import forked_ranks
from simulator.jobs import simulate
from snippets import MANUAL, blocks_of, run_on_rank

from aiocoll.testing import Ranks

SETUPS = sorted(Path(__file__).with_name("pages").glob("*.py"))
PAGES = [importlib.import_module(f"pages.{path.stem}").page for path in SETUPS]


@pytest.mark.parametrize("path", MANUAL, ids=lambda path: path.stem)
def test_every_block_is_run_or_has_a_reason(path):
    known = {page.block(marker) for page in PAGES if page.path == path for marker in page.markers}
    assert [str(block) for block in blocks_of(path) if block not in known] == []


@pytest.mark.parametrize(
    ("page", "job"),
    [pytest.param(page, job, id=f"{page.path.stem}-{job}") for page in PAGES for job in page.jobs],
)
def test_on_ranks(page, job, tmp_path):
    snippets = [(page.block(marker), setup) for marker, setup in page.jobs[job]]
    # The path of a socket must be short.
    with forked_ranks(torch=job.torch), tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        arguments = run_on_rank, job.ranks, snippets, tmp_path
        options = {"env": {"SNIPPET_SOCKETS": sockets}, "timeout": 100}
        if job.gpus:
            simulate(*arguments, devices=job.gpus, libraries=("torch",), **options)
        else:
            Ranks.run(*arguments, **options)


@pytest.mark.parametrize(
    ("page", "marker", "setup"),
    [
        pytest.param(page, marker, setup, id=f"{page.path.stem}-{setup.__name__}")
        for page in PAGES
        for marker, setup in page.local
    ],
)
def test_in_this_process(page, marker, setup, request, forked_ranks):
    fixtures = inspect.signature(setup).parameters.keys() - {"block"}
    setup(block=page.block(marker), **{name: request.getfixturevalue(name) for name in fixtures})
