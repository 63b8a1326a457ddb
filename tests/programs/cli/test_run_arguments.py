"""What ``aiocoll run`` accepts, and what it hands to the ranks."""

import ast
import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("forked_programs")

SHOW_ENVIRONMENT = """
    names = ("AIOCOLL_", "RANK", "LOCAL_", "WORLD_SIZE", "OMP_NUM_THREADS")
    print({k: v for k, v in os.environ.items() if k.startswith(names)})
"""


def environments(cli, *options, **kwargs):
    done = cli.run("run", *options, cli.script(SHOW_ENVIRONMENT), **kwargs)
    assert done.returncode == 0, done.stderr
    return [ast.literal_eval(line.split(" ", 1)[1]) for line in sorted(done.stdout.splitlines())]


def test_each_rank_learns_its_place(cli):
    ranks = environments(cli, "-n", 3)
    for name in "AIOCOLL_RANK", "RANK", "LOCAL_RANK":
        assert [env[name] for env in ranks] == ["0", "1", "2"]
    for name in "AIOCOLL_WORLD_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
        assert [env[name] for env in ranks] == ["3"] * 3


@pytest.mark.parametrize("name", ["AIOCOLL_ADDRESS", "AIOCOLL_TOKEN"])
def test_two_jobs_never_meet(cli, name):
    inherited = {name: "left-over"}
    first, second = ({e[name] for e in environments(cli, "-n", 2, env=inherited)} for _ in range(2))
    assert len(first) == len(second) == 1
    assert len(first | second | {"left-over"}) == 3


def test_the_address_is_private_and_fits_a_socket_and_is_removed(cli, tmp_path):
    deep = tmp_path / ("x" * 120)
    deep.mkdir()
    script = cli.script("""
        import socket
        path = os.environ["AIOCOLL_ADDRESS"].removeprefix("ipc://")
        socket.socket(socket.AF_UNIX).bind(path)
        print(oct(os.stat(os.path.dirname(path)).st_mode & 0o777), path)
    """)
    _, mode, path = cli.run("run", "-n", 1, script, env={"TMPDIR": str(deep)}).stdout.split()
    assert mode == "0o700"
    assert not Path(path).parent.exists()


def test_a_later_node_continues_the_numbering_with_the_users_token(cli):
    options = ["-n", 2, "--nodes", 3, "--node-rank", 1, "--address", " localhost:29500 "]
    ranks = environments(cli, *options, env={"AIOCOLL_TOKEN": "shared"})
    assert [(env["AIOCOLL_RANK"], env["LOCAL_RANK"]) for env in ranks] == [("2", "0"), ("3", "1")]
    for env in ranks:
        assert (env["AIOCOLL_WORLD_SIZE"], env["LOCAL_WORLD_SIZE"]) == ("6", "2")
        assert (env["AIOCOLL_ADDRESS"], env["AIOCOLL_TOKEN"]) == ("localhost:29500", "shared")


def test_cores_are_shared_out_unless_the_user_has_chosen(cli):
    cores = int(environments(cli, "-n", 1)[0]["OMP_NUM_THREADS"])  # A quota may make them fewer.
    assert 1 <= cores <= os.cpu_count()
    share = max(1, cores // 3)
    assert environments(cli, "-n", 3)[0]["OMP_NUM_THREADS"] == str(share)
    assert environments(cli, "-n", 1, env={"OMP_NUM_THREADS": "7"})[0]["OMP_NUM_THREADS"] == "7"


@pytest.mark.parametrize("target", [["job.py"], ["-m", "job"]])
def test_options_after_the_script_belong_to_it(cli, target):
    cli.script("print(sys.argv[1:])")
    args = ["-n", "9", "--help", "--", "-m", "two words"]
    assert cli.run("run", "-n", 1, *target, *args).stdout == f"[0] {args}\n"


def test_only_rank_0_reads_the_input(cli):
    script = cli.script("print(repr(sys.stdin.read()))")
    job = cli.start("run", "-n", 2, script, stdin=subprocess.PIPE)
    stdout, _ = job.communicate("hello", timeout=60)
    assert sorted(stdout.splitlines()) == ["[0] 'hello'", "[1] ''"]


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ("job.py", "-n"),
        ("-n 0 job.py", "1<=x<=4096"),
        ("-n two job.py", "'two'"),
        ("-n 2", "SCRIPT"),
        ("-n 2 missing.py", "no script 'missing.py'"),
        ("-n 2 --address= job.py", "--address is empty"),
        ("-n 2 --node-rank 1 job.py", "must be below --nodes"),
        ("-n 2 --nodes 2 --node-rank 0 job.py", "needs --address"),
        ("-n 2 --nodes 2 --address localhost:1 job.py", "needs --node-rank"),
        ("-n 2 --nodes 4096 --node-rank 0 --address localhost:1 job.py", "limit of 4096"),
    ],
)
def test_bad_input_starts_nothing(cli, args, complaint):
    cli.script("print('started')")
    done = cli.run("run", *args.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr
