"""CUDA arrays in nested containers, beside Python numbers, and in registered types."""

import dataclasses

import numpy as np
import pytest
from pair_rig import PATIENCE, download, in_one_process, pair, together, upload

import aiocoll


@dataclasses.dataclass
class Batch:
    inputs: object
    names: object


def _nested(groups):
    def tree(rank):
        strided = upload(np.full(8, rank + 1, "f2"), rank)[::2]
        return {"a": [upload(np.full(50_000, rank + 1, "f4"), rank, "torch"), {"b": strided}]}

    for extra in {}, {"samples": 2**63}:
        for call, wanted, samples in [
            (lambda g, t: g.allreduce(t), [3, 3], [2**64] * 2),
            (lambda g, t: g.allreduce(t, "max"), [2, 2], [2**63] * 2),
            (lambda g, t: g.reduce(t, 1), [1, 3], [2**63, 2**64]),
            (lambda g, t: g.broadcast(t, 1), [2, 2], [2**63] * 2),
        ]:
            futures = [call(group, tree(group.rank) | extra) for group in groups]
            for rank, future in enumerate(futures):
                got = future.wait(PATIENCE)
                assert {*download(got["a"][0]), *download(got["a"][1]["b"])} == {wanted[rank]}
                assert not extra or got["samples"] == samples[rank]


def nested_under_nccl(patch):
    with pair() as groups:
        _nested(groups)
        futures = [g.allreduce([upload([1.0], g.rank), 1]) for g in groups]
        assert [future.on_stream(0).wait(PATIENCE)[1] for future in futures] == [2, 2]


def nested_when_staged(patch):
    with pair("shm") as groups:
        _nested(groups)


def in_a_registered_type(patch):
    aiocoll.register_type(Batch)
    with pair() as groups:
        batch = Batch({"x": upload([1.0, 2.0], 0)}, np.array(["a", "bc"]))
        for like in None, upload([0], 1):
            sent, coming = groups[0].send_object(batch, 1), groups[1].recv_object(0, like=like)
            got, _ = coming.wait(PATIENCE), sent.wait(PATIENCE)
            assert got.inputs["x"].device.id == 1 and download(got.inputs["x"]).tolist() == [1, 2]
            assert type(got.names) is np.ndarray and got.names.tolist() == ["a", "bc"]
        got = together(groups, lambda group: group.broadcast_object(batch))[1]
        assert download(got.inputs["x"]).tolist() == [1, 2]
        with pytest.raises(ValueError, match=r"t\['a'\]\[0\] is on a GPU and t\['b'\] is on the"):
            groups[0].allreduce({"a": [batch.inputs["x"]], "b": np.ones(1)})


test_values = in_one_process(nested_under_nccl, nested_when_staged, in_a_registered_type)
