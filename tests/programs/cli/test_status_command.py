"""``aiocoll status`` and ``aiocoll trace``, on a job that is really stuck."""

import json
import os
import re
import time

import pytest

import aiocoll
from aiocoll.testing import Ranks

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("forked_programs")]

TOKEN = "0123456789abcdef" * 2


def stall():
    with aiocoll.join(
        "stuck", label=f"w{os.environ['AIOCOLL_RANK']}", heartbeat_timeout=600
    ) as group:
        if group.rank == 0:
            group.barrier(key="late")
            aiocoll.join("half", rank=1, world_size=2)
            aiocoll.join_running("stuck")
            group.wait_joiners().wait()
        Ranks.report("ready")
        Ranks.hear("never")


def poll(cli, address, condition):
    end = time.monotonic() + 30
    while True:
        done = cli.run("status", address, "--json", env={"AIOCOLL_TOKEN": TOKEN})
        assert done.returncode == 0, done.stderr
        if condition(found := json.loads(done.stdout)):
            return found
        assert time.monotonic() < end, found


def test_it_shows_who_waits_for_whom_and_who_has_gone(cli):
    with Ranks(stall, 3, env={"AIOCOLL_TOKEN": TOKEN}) as job:
        address = job.address
        job.expect("ready")
        found = poll(cli, address, lambda found: found["groups"] and found["forming"])
        assert found["forming"] == [{"name": "half", "world_size": 2, "missing": [0]}]
        assert found["joiners"] == {"stuck": 1}
        (group,) = found["groups"]
        assert [each["label"] for each in group["ranks"]] == ["w0", "w1", "w2"]
        assert [[wait["ranks"] for wait in each["waits"]] for each in group["ranks"]] == [
            [[1, 2]],
            [],
            [],
        ]

        job.stop(2)
        lines = cli.run("status", address, env={"AIOCOLL_TOKEN": TOKEN}).stdout.splitlines()
        assert re.fullmatch(
            r"  rank 0: barrier.*late.* has waited [\d.]+ s for ranks 1, 2 "
            r"\(rank 1 is 'w1', rank 2 is 'w2'\)",
            lines[1],
        )
        assert lines[:1] + lines[2:] == [
            "group 'stuck': 3 ranks (rank 0 is 'w0', rank 1 is 'w1', rank 2 is 'w2')",
            "  rank 2: no answer (rank 2 is 'w2')",
            "group 'half': forming, 2 ranks, waiting for rank 0",
            "group 'stuck': 1 waiting to join",
        ]

        for env in ({}, {"AIOCOLL_TOKEN": TOKEN[::-1]}):
            refused = cli.run("status", address, env=env)
            assert (refused.returncode, refused.stdout) == (1, "")
            assert "AIOCOLL_TOKEN" in refused.stderr

        job.kill(2)
        found = poll(cli, address, lambda found: found["groups"][0]["ranks"][2]["state"] == "lost")
        assert [each["state"] for each in found["groups"][0]["ranks"]] == ["live", "live", "lost"]


def test_an_idle_rendezvous_has_no_groups_and_a_stopped_one_is_an_error(cli):
    server = cli.start("rendezvous")
    address = server.stdout.readline().strip()
    assert cli.run("status", address).stdout == "no groups\n"
    server.terminate()
    server.wait(60)
    done = cli.run("status", address)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "no rendezvous answers" in line


def one_barrier():
    with aiocoll.join() as group:
        group.barrier().wait()


def test_trace_merges_a_track_for_each_rank(cli):
    Ranks.run(one_barrier, 2, env={"AIOCOLL_TRACE": str(cli.folder / "traces")})
    assert cli.run("trace", "traces").stdout == "Merged 2 traces into trace.json\n"
    events = json.loads((cli.folder / "trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if "barrier" in event["name"]}) == 2
