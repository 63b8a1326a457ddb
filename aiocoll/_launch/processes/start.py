"""What every starter of local ranks needs: a guard, their variables, words for an exit."""

import signal
import subprocess

from aiocoll._core.cpus import count_cores

# Its input ends when its parent does, even by SIGKILL.
_GUARD = """
trap '' HUP INT QUIT TERM TSTP TTIN TTOU USR1 USR2
echo ready
read -r _
rm -rf -- "$1"
kill -s KILL 0
"""


def start_guard(folder: str) -> "subprocess.Popen[bytes]":
    """It leads a new process group. When its input ends, it removes `folder` and kills them all."""
    guard = subprocess.Popen(
        ["/bin/sh", "-c", _GUARD, "aiocoll-guard", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        process_group=0,
    )
    assert guard.stdout is not None
    guard.stdout.readline()
    return guard


def rank_variables(rank: int, world_size: int, local_rank: int, local_size: int) -> dict[str, str]:
    return {
        "AIOCOLL_RANK": str(rank),
        "AIOCOLL_WORLD_SIZE": str(world_size),
        "RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(local_size),
    }


def threads_for_each(ranks: int) -> int:
    return max(1, count_cores() // ranks)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
