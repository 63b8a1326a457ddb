from snippets import Page

from .hosts import TRAIN

page = Page("docs/launching.md")
page.cannot_run("--host node0:4", "It needs MPI's daemons on two hosts")
page.cannot_run("#SBATCH", "It needs Slurm")


@page.in_test("aiocoll run -n 4")
def launchers(block, tmp_path):
    """tests/programs/launchers has jobs under torchrun and mpirun, which are slow to start."""
    (tmp_path / "train.py").write_text(TRAIN)
    block = block.without("torchrun", "mpirun", "srun").replacing({"-n 4": "-n 2"})
    assert sorted(block.shell(tmp_path).splitlines()) == ["1", "[0] 2", "[1] 2"]
