"""Refuses, on every rank alike, the groups that NCCL would fail on obscurely or hang on."""

import json
import os
from typing import NamedTuple

from aiocoll.backend import Context

from ._finding import Unusable, spell

_SHARING_SINCE = 23003
_nonce = os.urandom(8).hex()


class _Rank(NamedTuple):
    """What a rank tells the others before the communicator opens."""

    version: int
    gpu: str
    process: str
    host_id: str | None
    may_share: bool
    blocking: bool


def check_ranks(context: Context, uuid: bytes, version: int) -> None:
    mine = _Rank(
        version,
        uuid.hex(),
        f"{_nonce}-{os.getpid()}",
        os.environ.get("NCCL_HOSTID"),
        version >= _SHARING_SINCE and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1",
        os.environ.get("NCCL_COMM_BLOCKING") == "1",
    )
    ranks = [_Rank(*json.loads(each)) for each in context.exchange(json.dumps(mine).encode())]
    sharers: dict[str, list[int]] = {}
    for number, rank in enumerate(ranks):
        if rank.version != ranks[0].version:
            raise Unusable(
                f"rank 0 has NCCL {spell(ranks[0].version)} and rank {number} has "
                f"{spell(rank.version)}. Install the same release for every rank"
            )
        if rank.blocking:
            raise Unusable(
                f"rank {number} has NCCL_COMM_BLOCKING=1, under which a wait for a lost rank "
                "could not be ended. Unset it"
            )
        for earlier in sharers.setdefault(rank.gpu, []):
            if not _can_share(ranks[earlier], rank):
                raise Unusable(
                    f"ranks {earlier} and {number} are on the same GPU, and NCCL needs one for "
                    'each. Give each its own with device=, or use backend="auto", which stages '
                    "their arrays through host memory"
                )
        sharers[rank.gpu].append(number)


def _can_share(one: _Rank, other: _Rank) -> bool:
    # In one process they would launch one at a time, and the first would wait for the second.
    return one.process != other.process and (
        one.host_id != other.host_id or (one.may_share and other.may_share)
    )
