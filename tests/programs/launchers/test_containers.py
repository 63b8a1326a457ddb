"""What a container changes: the CPU quota, and which system calls work."""

import errno
import os
import socket
import sys

import numpy as np
import pytest

import aiocoll
from aiocoll._core import cpus
from aiocoll._launch.processes.start import threads_for_each

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

V2 = ("0::/pod/app", "/ {} rw - cgroup2 cgroup2 rw")
V1 = ("4:memory:/x\n3:cpu,cpuacct:/pod/app", "/ {} rw shared:9 - cgroup cgroup rw,cpu,cpuacct")
DOCKER_V1 = (V1[0], "/pod/app {} ro - cgroup cgroup rw,cpu,cpuacct")


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.fixture
def confine(tmp_path, monkeypatch):
    """Puts the process on a host of 16 cores, in the cgroup given."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(cpus, "_PROCESS", tmp_path)

    def confine(cgroup, mount, files):
        point = tmp_path / "c groups"
        (tmp_path / "cgroup").write_text(f"{cgroup}\n")
        mount = mount.format(str(point).replace(" ", r"\040"))
        (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 sda rw\n2 1 0:9 {mount}\n")
        for name, value in files.items():
            (point / name).parent.mkdir(parents=True, exist_ok=True)
            (point / name).write_text(f"{value}\n")

    return confine


@pytest.mark.parametrize(
    ("layout", "files", "cores"),
    [
        (V2, {"pod/app/cpu.max": "max 100000"}, 16),
        (V2, {"pod/app/cpu.max": "400000 100000"}, 4),
        (V2, {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "100000 50000"}, 2),
        (V2, {"pod/app/cpu.max": "max 100000", "cpu.max": "250000 100000"}, 3),
        (V2, {"pod/app/cpu.max": "5000 100000"}, 1),
        (V2, {"pod/app/cpu.max": "6400000 100000"}, 16),
        (V2, {"pod/app/cpu.max": "", "pod/other/cpu.max": "1 1"}, 16),
        (("0::/", V2[1]), {"cpu.max": "600000 100000"}, 6),
        (V1, v1("pod/app", -1), 16),
        (V1, v1("pod/app", -1) | v1("pod", 300000), 3),
        (DOCKER_V1, v1(".", 500000), 5),
        (("nonsense", V2[1]), {}, 16),
    ],
)
def test_the_tightest_quota_limits_the_cores(confine, layout, files, cores):
    confine(*layout, files)
    assert (threads_for_each(1), threads_for_each(2)) == (cores, max(1, cores // 2))


@pytest.mark.parametrize(
    ("other", "pod", "cores"),
    [
        ("app", "max", 2),
        ("side", "max", 5),
        ("side", 4, 4),
        ("free", "max", 16),
    ],
)
def test_ranks_add_up_separate_quotas_and_share_a_common_one(confine, other, pod, cores):
    files = {"pod/cpu.max": f"{pod} 1", "pod/app/cpu.max": "2 1", "pod/side/cpu.max": "3 1"}
    theirs = []
    confine(f"0::/pod/{other}", V2[1], files)
    cpus.count_cores(lambda own: theirs.append(own) or [own])
    confine(*V2, files)
    assert cpus.count_cores(lambda own: [own, *theirs]) == cores


def test_shm_opens_where_a_listening_socket_cannot_be_shut_down(monkeypatch, tmp_path):
    def as_under_gvisor(self, how):
        raise OSError(errno.ENOTCONN, os.strerror(errno.ENOTCONN))

    monkeypatch.setattr(socket.socket, "shutdown", as_under_gvisor)
    options = {"world_size": 2, "address": f"file://{tmp_path}/job", "backend": "shm"}
    joins = [aiocoll.join(rank=rank, join_timeout=20, **options) for rank in range(2)]
    with joins[0] as first, joins[1] as second:
        sums = [group.allreduce(np.ones(1)) for group in (first, second)]
        assert [each.wait(20)[0] for each in sums] == [2, 2]
