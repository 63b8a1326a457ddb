"""How a job under ``aiocoll run`` ends."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import pytest
from commands import invoke
from internals.limits import set_limits
from waiting import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Each rank reports itself and a child, neither of which heeds a polite request.
STUBBORN = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, lambda *_: print("interrupted"))
    child = subprocess.Popen(["sleep", "100"])
    print(os.getpid(), child.pid, os.environ["AIOCOLL_ADDRESS"])
"""


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


class StubbornJob:
    def __init__(self, cli, *options, then="time.sleep(100)"):
        self.launcher = cli.start("run", "-n", 2, *options, cli.script(f"{STUBBORN}    {then}"))
        reports = [self.launcher.stdout.readline().split() for _ in range(2)]
        self.pids = [int(pid) for report in reports for pid in report[1:3]]
        self.folder = Path(reports[0][3].removeprefix("ipc://")).parent

    def leaves_nothing(self):
        return eventually(lambda: set(map(state, self.pids)) == {"Z"} and not self.folder.exists())


@pytest.mark.parametrize(
    ("failure", "code", "note"),
    [
        ("sys.exit(7)", 7, "exited with code 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "was ended by signal 9 (Killed)"),
    ],
)
def test_the_first_failure_stops_the_rest_and_gives_the_exit_code(cli, failure, code, note):
    done = cli.run("run", "-n", 3, cli.script(f"{failure} if rank == 1 else time.sleep(100)"))
    assert done.returncode == code
    assert done.stderr == f"aiocoll: rank 1 {note}\n"


def test_an_uncaught_exception_gives_way_to_a_peers_own_exit_code(cli, monkeypatch):
    set_limits(monkeypatch, run_settle_seconds=60)
    script = cli.folder / cli.script("time.sleep(rank); sys.exit(7 if rank else 1)")
    assert invoke("run", "-n", 2, script).exit_code == 7


def test_a_rank_that_ends_well_stops_nobody(cli):
    done = cli.run("run", "-n", 2, cli.script("time.sleep(rank); print('finished')"))
    assert (done.returncode, done.stdout.count("finished")) == (0, 2)


def test_a_rank_that_will_not_stop_is_killed(cli, tmp_path):
    wait = "while not (rank and os.path.exists('fail')): time.sleep(0.01)\n    sys.exit(3)"
    job = StubbornJob(cli, "--grace", 0.1, then=wait)
    (tmp_path / "fail").touch()
    assert job.launcher.wait(60) == 3
    assert "rank 0 did not stop, and was killed" in job.launcher.stderr.read()
    assert job.leaves_nothing()


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1"])
def test_signals_reach_every_rank(cli, name):
    script = cli.script(f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.{name}])
        print("ready")
        print(signal.sigwait([signal.{name}]).name)
    """)
    job = cli.start("run", "-n", 2, "--grace", 60, script)
    assert all("ready" in job.stdout.readline() for _ in range(2))
    job.send_signal(signal.Signals[name])
    assert job.wait(60) == 0
    assert sorted(job.stdout.read().splitlines()) == [f"[0] {name}", f"[1] {name}"]


def test_a_signal_reaches_a_rank_that_left_the_process_group(cli):
    job = cli.start("run", "-n", 1, cli.script("os.setsid(); print('ready'); time.sleep(100)"))
    assert "ready" in job.stdout.readline()
    job.terminate()
    assert job.wait(60) == 128 + signal.SIGTERM


def test_a_second_interrupt_kills(cli):
    job = StubbornJob(cli, "--grace", 100)
    job.launcher.send_signal(signal.SIGINT)
    assert "interrupted" in job.launcher.stdout.readline()
    time.sleep(0.5)  # any sooner, and it is taken for a copy of the first
    job.launcher.send_signal(signal.SIGINT)
    assert job.launcher.wait(60) == 128 + signal.SIGKILL
    assert job.leaves_nothing()


def test_suspending_the_launcher_suspends_the_job(cli):
    job = StubbornJob(cli)
    everyone = [job.launcher.pid, *job.pids]
    job.launcher.send_signal(signal.SIGTSTP)
    assert eventually(lambda: set(map(state, everyone)) == {"T"})
    job.launcher.send_signal(signal.SIGCONT)
    assert eventually(lambda: set(map(state, everyone)) == {"S"})


def test_children_of_ranks_end_with_the_job(cli):
    job = StubbornJob(cli, then="pass")
    assert job.launcher.wait(60) == 0
    assert job.leaves_nothing()


def test_a_killed_launcher_leaves_nothing(cli):
    job = StubbornJob(cli)
    job.launcher.kill()
    assert job.leaves_nothing()


def test_a_daemon_holding_the_output_open_does_not_hold_up_the_launcher(cli):
    script = cli.script("print(subprocess.Popen(['sleep', '100'], start_new_session=True).pid)")
    done = cli.run("run", "-n", 1, script)
    os.kill(int(done.stdout.split()[1]), signal.SIGKILL)
    assert done.returncode == 0


def test_running_out_of_descriptors_is_one_line(cli):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))

    done = cli.run("run", "-n", 20, cli.script("time.sleep(100)"), preexec_fn=limit)
    assert done.returncode == 1
    assert done.stderr == "Error: Cannot start the ranks: [Errno 24] Too many open files\n"
