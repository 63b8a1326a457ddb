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


CALLBACK_SCRIPT = """
import atexit, sys, threading, time

def last_handler():  # Registered first, so it runs after aiocoll's, which ends the receive.
    inside.wait()

atexit.register(last_handler)

import torch
import torch.distributed as dist
import aiocoll.torch

inside = threading.Event()

def callback(_):
    inside.set()
    for _ in range(300):
        time.sleep(0.001)
    print("ended")

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

dist.init_process_group("aiocoll", store=dist.HashStore(), rank=0, world_size=1)
dist.irecv(torch.ones(1), 0).get_future().then(callback)
sys.slow_exit = SlowExit()
"""


def test_a_callback_that_runs_during_the_exit_ends_first():
    ended = subprocess.run(
        [sys.executable, "-c", CALLBACK_SCRIPT], capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, ended.stdout) == (0, "ended\n"), ended.stderr
