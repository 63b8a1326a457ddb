"""One real Ray cluster, in a network namespace that has only loopback.

Ray listens on every interface and probes outside addresses, so this process never imports it.
"""

import importlib.util
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ADDRESSES = {"direct": "127.0.0.1:6379", "client": "ray://127.0.0.1:10001"}
PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"

# It is process 1 of its namespace, so the kernel ends all of Ray with it, and it ends with pytest.
HEAD = """
ip link set lo up || exit
"$0" -m ray.scripts.scripts start --head --node-ip-address=127.0.0.1 --port=6379 \
  --ray-client-server-port=10001 --num-cpus=4 --num-gpus=0 --object-store-memory=100000000 \
  --no-monitor --include-log-monitor=false \
  --include-dashboard=false --disable-usage-stats --temp-dir="$1/ray" >&2 || exit
echo ready
read -r _
"""


class Cluster:
    def __init__(self, head, env):
        self._head, self._env = head, env

    def start(self, *argv, **options):
        spaces = f"/proc/{self._head.pid}/ns"
        enter = ["nsenter", f"--net={spaces}/net", f"--mount={spaces}/mnt", f"--wd={HERE}"]
        enter += [f"--pid={spaces}/pid_for_children"]
        if os.geteuid():
            enter += [f"--user={spaces}/user", "--preserve-credentials"]
        return subprocess.Popen(
            [*enter, sys.executable, *map(str, argv)],
            env=self._env,
            text=True,
            stdout=subprocess.PIPE,
            **options,
        )

    def output(self, *argv):
        process = self.start(*argv)
        output, _ = process.communicate(timeout=100)
        assert process.returncode == 0, output
        return output


@pytest.fixture(scope="module")
def cluster():
    for module in ("ray", "torch"):
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"{module} is not installed")
    for tool in ("unshare", "nsenter", "ip"):
        if shutil.which(tool, path=PATH) is None:
            pytest.skip(f"keeping Ray off the network needs {tool}")
    unshare = ["unshare", *(["-r"] if os.geteuid() else []), "-np", "--kill-child", "--mount-proc"]
    trial = subprocess.run([*unshare, "true"], capture_output=True, text=True, timeout=30)
    if trial.returncode:
        pytest.skip(f"cannot make a namespace to keep Ray off the network: {trial.stderr}")
    # A short path, for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
        env = {k: v for k, v in os.environ.items() if not re.match(r"(?i)ray_|.*_proxy$", k)}
        env |= {"PATH": PATH, "HOME": folder, "TMPDIR": folder, "RAY_TMPDIR": folder}
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        env |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        env["RAY_worker_niceness"] = "0"  # Or the other tests would leave its workers no CPU.
        # Ray Client's proxy forks while gRPC is busy; with fork support on, the child can die.
        env["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [*unshare, "sh", "-c", HEAD, sys.executable, folder]
        with subprocess.Popen(command, env=env, text=True, **pipes) as head:
            try:
                assert head.stdout.readline() == "ready\n"
                yield Cluster(head, env)
            finally:
                head.stdin.close()
                try:
                    head.wait(10)
                finally:
                    head.kill()


@pytest.fixture(scope="module", params=ADDRESSES)
def driver(cluster, request):
    process = cluster.start("ray_driver.py", ADDRESSES[request.param], stdin=subprocess.PIPE)
    yield process
    process.communicate(timeout=30)


@pytest.mark.parametrize(
    "case",
    [
        "bad_arguments",
        "no_room",
        "the_users_actors",
        "training_then_a_failing_function",
        "a_dead_worker_in_the_users_placement_group",
    ],
)
def test_driver(driver, case):
    print(case, file=driver.stdin, flush=True)
    if failure := json.loads(driver.stdout.readline()):
        pytest.fail(failure, pytrace=False)


def test_example(cluster):
    output = cluster.output(HERE.parents[1] / "examples" / "ray_training.py", ADDRESSES["direct"])
    losses = dict(re.findall(r"^rank (\d): loss (\S+)$", output, re.MULTILINE))
    assert list(losses) == ["0", "1"]
    assert all(float(loss) < 1e-3 for loss in losses.values())


def test_the_manual(cluster):
    cluster.output("ray_manual.py", ADDRESSES["direct"])


def test_importing_aiocoll_leaves_ray_alone():
    code = "import aiocoll, sys; sys.exit('ray' in sys.modules or 'aiocoll.ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
