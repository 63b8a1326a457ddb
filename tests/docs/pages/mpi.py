import shlex

from components import require
from mpirun import LAUNCHER, run_script
from snippets import Page

page = Page("plugins/mpi/README.md")


@page.in_test("pip install")
def commands(block, tmp_path):
    require("mpi")
    # `make dev` installs the plugin, and tests/backends/conformance checks it.
    launcher = shlex.join(LAUNCHER).replace("'{n}'", "1")
    block = block.without("pip install", "aiocoll check").replacing({"mpirun -n 1": launcher})
    assert ["mpi", "yes", "cpu"] in map(str.split, block.shell(tmp_path).splitlines())


@page.in_test('backend="mpi"')
def job(block, tmp_path):
    require("mpi")
    (script := tmp_path / "script.py").write_text(block.text)
    assert run_script(script, 2, tmp_path).count("1") == 2
