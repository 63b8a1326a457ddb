"""The exit of a process whose daemon threads are in the middle of calls on tensors."""

import subprocess
import sys

SCRIPT = """
import sys, threading, time
import torch
import aiocoll, aiocoll.torch

group = aiocoll.join(rank=0, world_size=1).wait()

def loop(call, started):
    while True:  # Also once the group has closed.
        try:
            call(torch.ones(8)).wait()
        except aiocoll.CollectiveError:
            pass
        started.set()

class SlowExit:
    # Releases the GIL during finalization, so that every thread has asked for it by the end.
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

for call in (group.allgather, group.allreduce, group.allgatherv, aiocoll.torch.allreduce):
    started = threading.Event()
    threading.Thread(target=loop, args=(call, started), daemon=True).start()
    started.wait()
sys.slow_exit = SlowExit()
print("torch._dynamo" in sys.modules)
"""


def test_daemon_threads_do_not_crash_the_exit():
    ended = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    assert ended.stdout == "False\n"  # Nor has any call imported the compiler.
