"""Hundreds of ranks join. How long that takes is the benchmark's business."""

from crowd import Crowd, join_ranks


def test_hundreds_of_ranks_join_and_each_learns_every_address(tmp_path):
    with Crowd(tmp_path) as crowd:
        crowd.run(join_ranks, 300)  # Each process checks what its ranks were given.
