import os
import sys
from pathlib import Path

import pytest

FOLDER = Path(sys.prefix, "frameworks")
if not FOLDER.exists():
    raise pytest.UsageError(f"the frameworks are not in {FOLDER}: run `make test-frameworks`")
sys.path.append(str(FOLDER))

os.environ.update(
    # Ranks are forked from this process, so it must start no threads.
    OMP_NUM_THREADS="1",
    CUDA_VISIBLE_DEVICES="",
    DS_ACCELERATOR="cpu",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
)
pytest.register_assert_rewrite("jobs")
