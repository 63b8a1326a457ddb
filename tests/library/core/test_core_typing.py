"""What mypy makes of a user's program."""

import subprocess
import sys
from pathlib import Path

import aiocoll

# An ignore that is not needed is an error, so each of those lines has to be refused.
PROGRAM = """
from dataclasses import dataclass
from typing import Any, assert_type

import numpy as np
import numpy.typing as npt

import aiocoll

Floats = npt.NDArray[np.float32]

@aiocoll.register_type
@dataclass
class Config:
    rate: float

async def main(
    group: aiocoll.Group, row: np.ndarray[tuple[int], np.dtype[np.float32]], out: Floats
) -> None:
    assert_type(await group.allreduce({"a": [out]}, "avg"), dict[str, list[Floats]])
    assert_type(await group.allreduce(0.5, aiocoll.ReduceOp.MAX), float)
    assert_type(await group.allgather(row, key=1, timeout=2), Floats)
    assert_type(await group.allgather(row, out=[out]), list[Floats])
    assert_type(await group.allgather(b"bytes"), Any)
    assert_type(await group.gather(row), Floats | None)
    assert_type(await group.allgatherv(row), list[Floats])
    assert_type(await group.reduce_scatter(row, "max"), Floats)
    assert_type(await group.scatter(like=row), Floats)
    assert_type(await group.alltoall(row), Floats)
    assert_type(await group.alltoall([row]), list[Floats])
    assert_type(await group.recv(0, out=out), Floats)
    assert_type(group.recv(None, like=row, tag="t").wait(), Floats)
    assert_type(await group.recv(0), Any)
    assert_type(await group.allgather_object(Config(1)), list[Config])
    assert_type(await group.broadcast_object(None if group.rank else Config(1)), Config)
    group.allreduce(row, op="summ")  # type: ignore[arg-type]
    group.reduce_scatter(row, "summ")  # type: ignore[call-overload]
    group.allgather(row, tag=1)  # type: ignore[call-overload]
"""


def test_results_are_typed_and_a_wrong_op_is_refused(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # Reading these takes most of the time, and no signature here needs them.
    unread = "torch.*,cupy.*,ray.*,zmq.*,anyio.*,trio.*,rich.*,click.*,pytest.*,_pytest.*"
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict = True\nfollow_imports = silent\ncache_dir = /dev/null\n"
        f"mypy_path = {Path(aiocoll.__file__).parents[1]}\n"
        f"[mypy-{unread}]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    command = [sys.executable, "-m", "mypy", "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stdout + done.stderr
