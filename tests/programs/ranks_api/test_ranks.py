"""`aiocoll.testing.Ranks` itself. The tests of recovery use the rest of it."""

import os
import signal
import tempfile
import threading
from pathlib import Path

import psutil
import pytest
from waiting import eventually

from aiocoll.testing import Ranks


def test_a_closure_talks_with_the_test_under_any_label():
    offset = 10

    async def echo(factor):
        Ranks.report("result", "not the result")
        return Ranks.hear("../go") * factor + offset

    with Ranks(echo, 2, 3) as job:
        assert job.expect("result") == ["not the result"] * 2
        job.tell("../go", 2)
        assert job.results(iter([1, 0])) == [16, 16]


def test_each_rank_has_its_own_wrapper_and_variables():
    source = "import os, sys; print(os.environ['OUTER'], os.environ['INNER'], sys.argv[1])"
    printed = Ranks.run(
        source,
        2,
        7,
        env=lambda rank: {"INNER": "ab"[rank]},
        wrap=lambda rank, command: ["env", f"OUTER={rank}", *command],
    )
    assert printed == ["0 a 7\n", "1 b 7\n"]


def test_a_failure_shows_what_the_ranks_wrote():
    with Ranks("print('said'); raise SystemExit('complained')", 1) as job:
        with pytest.raises(AssertionError, match="rank 0, exit code 1\nsaid\ncomplained"):
            job.results()
        with pytest.raises(AssertionError, match="rank 0 ended without reporting 'ready'"):
            job.expect("ready")
        with pytest.raises(ValueError, match="ranks 0 to 0, not -1"):
            job.kill(-1)


def test_a_hang_times_out_and_leaves_no_process():
    with Ranks("import signal; signal.pause()", 2, timeout=0.2) as job:
        job.stop(1)
        with pytest.raises(AssertionError, match="timed out waiting for rank 0 to exit"):
            job.wait()
    assert [process.returncode for process in job.processes] == [-signal.SIGKILL] * 2


OWNER = """
    import os, time
    from aiocoll.testing import Conformance, Ranks

    def ranks():
        import subprocess
        def hang():
            Ranks.report("up", subprocess.Popen(["sleep", "600"]).pid)
            time.sleep(600)
        job = Ranks(hang, 1)
        job.expect("up")
        job.stop(0)
        return job

    def conformance():
        # A launcher that ignores the hang-up, and stays after its ranks have gone.
        script = 'trap "" HUP; for i in $(seq {n}); do "$@" & done; sleep 600'
        suite = Conformance("shm", launcher=["sh", "-c", script, "sh"])
        suite.check(Conformance.FEATURES[0])
        return suite

    held = ranks(), conformance()
    if (forked := os.fork()) == 0:  # It must not keep its parent looking alive.
        Ranks.hear("checked")
        os._exit(0)
    Ranks.report("started", forked)
    time.sleep(600)
"""


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="it reads /proc")
def test_nothing_outlives_a_test_process_that_is_killed():
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # Short, for the sockets in it.
        Ranks(OWNER, 1, timeout=120, env={"TMPDIR": folder}) as owner,
    ):
        (forked,) = owner.expect("started")
        descendants = psutil.Process(owner.processes[0].pid).children(recursive=True)
        pids = {each.pid for each in descendants} - {forked}
        # A rank and its child; a launcher and its three ranks.
        assert sum(map(running, pids)) >= 6 and len(os.listdir(folder)) >= 2
        owner.kill(0)
        assert eventually(lambda: not (os.listdir(folder) or any(map(running, pids))))


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((print, 0), ValueError, "from 1 to"),
        ((None, 1), TypeError, "a function, a Path or source text"),
        ((print, 1, threading.Lock()), TypeError, "an argument cannot be sent .*lock"),
    ],
)
def test_bad_input(arguments, error, text):
    with pytest.raises(error, match=text):
        Ranks(*arguments)


@pytest.mark.parametrize("method", [Ranks.report, Ranks.hear])
def test_only_a_rank_reports_and_hears(method):
    with pytest.raises(RuntimeError, match="only in a process that Ranks has started"):
        method("ready")


def test_a_rank_does_not_load_the_conformance_suite():
    source = "import sys, aiocoll.testing; print({'ml_dtypes', 'pytest'} & set(sys.modules))"
    assert Ranks.run(source, 1) == ["set()\n"]
