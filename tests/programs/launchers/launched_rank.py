"""One rank of a job in test_launcher_jobs.py."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import aiocoll


def exercise(label):
    """Returns the rank, after two names at once, the same name again, and several devices."""
    for _ in range(2):
        joins = [aiocoll.join(name, join_timeout=60) for name in ("default", "other")]
        with joins[0] as group, joins[1] as other:
            labels = group.allgather_object(label).wait()
            assert other.allgather_object(other.rank).wait() == [0, 1]
    with aiocoll.join_devices(["cpu", "cpu"], join_timeout=60) as groups:
        assert [each.rank for each in groups] == [2 * group.rank, 2 * group.rank + 1]
        groups.barrier().wait()
    os.write(1, f"{labels}\n".encode())
    return group.rank


def plain(job):
    # All four ranks of the two jobs set off together.
    folder = Path(os.environ["TMPDIR"])
    (folder / f"ready-{os.getpid()}").touch()
    deadline = time.monotonic() + 60
    while len(list(folder.glob("ready-*"))) < 4:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    exercise(job)
    assert "torch" not in sys.modules


def restart():
    rank = int(os.environ["RANK"])
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        aiocoll.join(join_timeout=60).wait().close().wait()
        # Each leaves half of an introduction in the store.
        try:
            aiocoll.join(("default", "other")[rank], join_timeout=0.3).wait()
        finally:
            os._exit(1)
    assert exercise("restarted") == rank

    import torch.distributed as dist

    # A file store and the opposite numbering, so that torchrun's variables cannot be the source.
    store = f"file://{os.environ['TMPDIR']}/store"
    dist.init_process_group("gloo", init_method=store, rank=1 - rank, world_size=2)
    assert exercise("torch") == 1 - rank
    try:
        aiocoll.join(f"only {rank}", join_timeout=0.2).wait()
    except aiocoll.RendezvousError as error:
        assert f"no word from rank {rank} " in str(error), error
    else:
        raise AssertionError("a group formed with a rank absent")
    dist.barrier()
    dist.destroy_process_group()


def both():
    with aiocoll.join(join_timeout=60) as before:
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo", timeout=timedelta(seconds=60))
        with aiocoll.join("after", join_timeout=60) as after:
            total = after.allreduce(before.allreduce(torch.ones(1)).wait()).wait()
        dist.all_reduce(total)
        dist.destroy_process_group()
    print(total.item())


if __name__ == "__main__":
    {"plain": plain, "restart": restart, "both": both}[sys.argv[1]](*sys.argv[2:])
