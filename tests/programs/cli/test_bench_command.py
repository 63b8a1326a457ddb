import json
import os
import re
import sys

import matplotlib.font_manager  # noqa: F401  (builds the font cache, which may warn on stderr)
import pytest
from commands import invoke
from forking import forked_ranks
from PIL import Image

import aiocoll
from aiocoll.testing import Ranks

pytestmark = pytest.mark.usefixtures("forked_programs")

QUICK = ["--seconds", "0"]
BUS_FACTORS_OF_3 = {"allreduce": 4 / 3, "broadcast": 1, "reduce": 1, "sendrecv": 1}


OPERATIONS = ["allreduce", "broadcast", "reduce", "allgather", "allgatherv", "gather", "scatter"]
OPERATIONS += ["reduce_scatter", "alltoall", "sendrecv", "barrier"]
REDUCTIONS = [("bfloat16", "avg"), ("bool", "sum"), ("complex64", "avg"), ("float16", "max")]
REDUCTIONS += [("int64", "xor"), ("uint8", "prod")]


@pytest.fixture(scope="module")
def sweeps():
    """The results of each case, from one job in which 3 ranks run the command again and again."""
    cases = [(each, "float32", "sum") for each in OPERATIONS]
    cases += [("allreduce", *each) for each in REDUCTIONS]

    def sweep_each():  # Local, so that the ranks do not import this module, and matplotlib with it.
        printed = []
        for operation, dtype, op in cases:
            options = "--dtype", dtype, "--op", op, "--sizes", "0,4,100000", "--json", *QUICK
            done = invoke("bench", operation, *options, catch_exceptions=False)
            printed.append(done.output)
        return printed

    with forked_ranks():
        printed = Ranks.run(sweep_each, 3, timeout=110)[0]
    return dict(zip(cases, printed, strict=True))


def test_the_operations_are_those_that_it_offers():
    assert re.findall(r"'(\w+)'", invoke("bench", "other").output) == ["other", *OPERATIONS]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_operation_is_right_and_has_the_bus_factor_of_nccl_tests(sweeps, operation):
    results = json.loads(sweeps[operation, "float32", "sum"])["results"]
    assert results
    for row in results:
        assert row["wrong"] == 0
        assert row["algbw_gb_s"] == pytest.approx(row["bytes"] / row["latency_us"] / 1e3)
        factor = BUS_FACTORS_OF_3.get(operation, 2 / 3)
        assert row["busbw_gb_s"] == pytest.approx(row["algbw_gb_s"] * factor)


@pytest.mark.parametrize(("dtype", "op"), REDUCTIONS)
def test_other_dtypes_and_reductions_are_right(sweeps, dtype, op):
    assert {row["wrong"] for row in json.loads(sweeps["allreduce", dtype, op])["results"]} == {0}


def test_a_wrong_result_fails_the_command(monkeypatch):
    async def off_by_one(group, t, op):
        return t + 1

    monkeypatch.setattr(aiocoll.Group, "allreduce", off_by_one)
    result = invoke("bench", "-n", 1, "--sizes", "1K", *QUICK)
    assert result.exit_code == 1
    assert "allreduce was wrong at 1 KiB" in result.output


def test_it_starts_its_own_ranks_prints_json_and_draws(cli):
    sweep = ["allgather", "-n", 3, "-b", "1K", "-e", "16KiB", *QUICK]
    done = cli.run("bench", *sweep, "--json", "--plot", "sweep.svg")
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout)
    assert (report["operation"], report["world_size"]) == ("allgather", 3)
    assert [row["bytes"] for row in report["results"]] == [1020, 4092, 16380]
    assert "allgather float32, world size 3" in (cli.folder / "sweep.svg").read_text()


def test_it_joins_a_launchers_job(cli):
    done = cli.run("run", "-n", 3, "-m", "aiocoll", "bench", "--sizes", "64K", *QUICK)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("world size 3") == done.stdout.count("64 KiB") == 1


def test_by_default_it_starts_two_ranks_and_shows_progress_on_a_terminal(cli):
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb"):
        done = cli.run("bench", "--sizes", "2K", *QUICK, stderr=terminal, env={"TERM": "xterm"})
        os.set_blocking(screen, False)
        assert b"allreduce 2 KiB" in shown.read()
    assert "world size 2" in done.stdout


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ("--backend nonesuch", "nonesuch"),
        ("--dtype nonesuch", "unknown dtype 'nonesuch'"),
        ("--dtype int32 --op avg", "avg"),
        ("--sizes 1K,lots", "'lots' is not a size"),
    ],
)
def test_bad_input_is_one_line(capfd, args, complaint):
    result = invoke("bench", "-n", 2, *args.split())
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and line.startswith("Error: ") and complaint in line
    assert capfd.readouterr() == ("", "")  # No rank was started, to say it again.


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ("--plot sweep.txt", "its suffix must be .png, .svg, .pdf"),
        ("--plot nowhere/sweep.png", "cannot write nowhere/sweep.png: No such file"),
        ("--plot folder.png", "cannot write folder.png: Is a directory"),
        ("--plot sweep.png barrier", "needs a size above 0"),
        ("--plot sweep.png --sizes 0", "needs a size above 0"),
    ],
)
def test_a_plot_that_cannot_be_made_is_refused_first(monkeypatch, tmp_path, args, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.png").mkdir()
    result = invoke("bench", "-n", 1, "--seconds", 3600, *args.split())  # A sweep would not end.
    assert result.exit_code == 1
    (line,) = result.output.splitlines()
    assert complaint in line


def test_a_launchers_job_refuses_a_plot_once(cli):
    done = cli.run("run", "-n", 2, "-m", "aiocoll", "bench", "--plot", "nowhere/sweep.png")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("Error") == done.stderr.count("cannot write") == 1


def plot(path, size="8"):
    return invoke("bench", "-n", 1, "--sizes", size, *QUICK, "--plot", path)


def test_a_plot_without_matplotlib_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = plot(tmp_path / "sweep.png")
    assert result.exit_code == 1 and re.search("needs matplotlib.*`plot` extra", result.output)


def test_checking_a_plots_file_changes_nothing(tmp_path):
    (tmp_path / "old.png").write_text("old")
    for name in "old.png", "new.png":  # The sweep fails, after the check.
        assert "not enough memory" in plot(tmp_path / name, 2**60).output
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"old.png": "old"}


def test_a_png_has_a_palette_to_keep_it_small(tmp_path):
    assert plot(tmp_path / "sweep.PNG").exit_code == 0
    with Image.open(tmp_path / "sweep.PNG") as image:
        assert (image.format, image.mode) == ("PNG", "P")


@pytest.mark.parametrize(
    ("typed", "size", "shown"),
    [
        ("0", 0, "0 B"),
        ("8B", 8, "8 B"),
        ("64K", 2**16, "64 KiB"),
        (" 64 kb ", 2**16, "64 KiB"),
        ("1MiB", 2**20, "1 MiB"),
        ("1.5g", 3 * 2**29, "1.5 GiB"),
    ],
)
def test_sizes_as_people_type_them(typed, size, shown):
    refusal = "--min-size is above --max-size"
    assert f"{refusal}, {shown}." in invoke("bench", "-b", size + 1, "-e", typed).output
    assert not size or refusal in invoke("bench", "-b", typed, "-e", size - 1).output


@pytest.mark.parametrize("typed", ["", "K", "-1", "1X", "1iB", "1 2"])
def test_what_is_not_a_size(typed):
    result = invoke("bench", f"--max-size={typed}")
    assert result.exit_code == 2 and "is not a size" in result.output
