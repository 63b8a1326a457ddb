import asyncio
import json
import os
import sys

import matplotlib.font_manager  # noqa: F401  (builds the font cache, which may warn on stderr)
import pytest
from click.testing import CliRunner
from PIL import Image

import aiocoll
from aiocoll._cli import main
from aiocoll._cli._plot import check_can_draw, draw
from aiocoll._cli._sizes import format_size, parse_size
from aiocoll._cli._sweep import Sweep
from aiocoll._cli._workloads import Workload
from aiocoll._cli.bench import OPERATIONS

pytestmark = pytest.mark.usefixtures("forked_programs")

QUICK = ["--seconds", "0"]
BUS_FACTORS_OF_3 = {"allreduce": 4 / 3, "broadcast": 1, "reduce": 1, "sendrecv": 1}


def sweep_on_3_ranks(tmp_path_factory, operation, dtype="float32", op="sum"):
    address = f"file://{tmp_path_factory.mktemp('bench')}/address"

    async def rank(number):
        async with aiocoll.join(rank=number, world_size=3, address=address) as group:
            return await Sweep(operation, dtype, op, [0, 4, 100_000], seconds=0).run(group)

    async def everyone():
        async with asyncio.timeout(60):
            return await asyncio.gather(*map(rank, range(3)))

    return asyncio.run(everyone())[0]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_operation_is_right_and_has_the_bus_factor_of_nccl_tests(tmp_path_factory, operation):
    results = sweep_on_3_ranks(tmp_path_factory, operation)
    assert results
    for row in results:
        assert row.wrong == 0
        assert row.algbw_gb_s == pytest.approx(row.bytes / row.latency_us / 1e3)
        factor = BUS_FACTORS_OF_3.get(operation, 2 / 3)
        assert row.busbw_gb_s == pytest.approx(row.algbw_gb_s * factor)


@pytest.mark.parametrize(
    ("dtype", "op"),
    [
        ("bfloat16", "avg"),
        ("bool", "sum"),
        ("complex64", "avg"),
        ("float16", "max"),
        ("int64", "xor"),
        ("uint8", "prod"),
    ],
)
def test_other_dtypes_and_reductions_are_right(tmp_path_factory, dtype, op):
    assert {row.wrong for row in sweep_on_3_ranks(tmp_path_factory, "allreduce", dtype, op)} == {0}


def test_a_wrong_result_fails_the_command(monkeypatch):
    right = Workload._expected
    monkeypatch.setattr(Workload, "_expected", lambda workload: right(workload) + 1)
    result = CliRunner().invoke(main, ["bench", "-n", "1", "--sizes", "1K", *QUICK])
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
def test_bad_input_is_one_line(cli, args, complaint):
    done = cli.run("bench", "-n", 2, *args.split())
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("Error: ")
    assert complaint in line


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
    monkeypatch.delattr(Sweep, "run")
    (tmp_path / "folder.png").mkdir()
    result = CliRunner().invoke(main, ["bench", "-n", "1", *args.split()])
    assert result.exit_code == 1
    (line,) = result.output.splitlines()
    assert complaint in line


def test_a_launchers_job_refuses_a_plot_once(cli):
    done = cli.run("run", "-n", 2, "-m", "aiocoll", "bench", "--plot", "nowhere/sweep.png")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("Error") == done.stderr.count("cannot write") == 1


def test_a_plot_without_matplotlib_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ValueError, match=r"needs matplotlib.*`plot` extra"):
        check_can_draw(tmp_path / "sweep.png")


def test_checking_a_plots_file_changes_nothing(tmp_path):
    (tmp_path / "old.png").write_text("old")
    check_can_draw(tmp_path / "old.png")
    check_can_draw(tmp_path / "new.png")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"old.png": "old"}


@pytest.mark.filterwarnings("error")
def test_what_is_drawn(monkeypatch, tmp_path):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda f, *_, **__: figures.append(f))
    draw(tmp_path / "sweep.pdf", {"title": {"a": {4096: 4, 0: 1, 1024: 2}, "b": {1024: 8}}})
    latency, bandwidth = figures[0].axes
    assert latency.lines[0].get_xydata().tolist() == [[1024, 2], [4096, 4]]
    assert bandwidth.lines[0].get_xydata().tolist() == [[1024, 0.512], [4096, 1.024]]
    assert [text.get_text() for text in latency.get_legend().get_texts()] == ["a", "b"]
    assert [text.get_text() for text in latency.get_xticklabels()] == ["1\nKiB", "4\nKiB"]


def test_a_png_has_a_palette_to_keep_it_small(tmp_path):
    draw(tmp_path / "sweep.PNG", {"title": {"a": {8: 1}}})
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
    assert parse_size(typed) == size
    assert format_size(size) == shown


@pytest.mark.parametrize("typed", ["", "K", "-1", "1X", "1iB", "1 2"])
def test_what_is_not_a_size(typed):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(typed)
