"""What can be read on the link while the digits example trains on 2 hosts of 2 ranks."""

import asyncio
import io
import os
import re
import runpy
import socket
import struct
import sys
from contextlib import redirect_stdout, suppress
from importlib.machinery import PathFinder
from unittest import mock

import numpy as np
from hosts import Hosts
from third_party import EXAMPLES, SOCKET, declare

import aiocoll

EPOCHS = 2
# From Linux's headers.
ETH_P_ALL, SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS = 3, 33, 263, 6


def train():
    """Run the example. Return what it prints, and every gradient and sum that this rank had."""
    arrays, allreduce = [], aiocoll.Group.allreduce

    def noting(group, gradients):
        arrays.extend([*map(np.copy, gradients), *gradients])  # The latter become the sums.
        return allreduce(group, gradients)

    main = runpy.run_path(str(EXAMPLES / "train_digits.py"))["main"]
    with (
        mock.patch.object(aiocoll.Group, "allreduce", noting),
        redirect_stdout(io.StringIO()) as out,
    ):
        asyncio.run(main(EPOCHS, None))
    return out.getvalue(), np.concatenate([each.ravel() for each in arrays])


def capture_training():
    """What the example prints, the bytes that cross ``eth0``, and how many hold its numbers."""
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 2**28)
        tap.bind(("eth0", ETH_P_ALL))
        printed, numbers = train()
        _, dropped = struct.unpack("II", tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
        assert not dropped
        captured = bytearray()
        with suppress(BlockingIOError):
            while True:
                captured += tap.recv(2**17, socket.MSG_DONTWAIT)
    # Zeros, and numbers with few digits, also turn up in headers.
    known = np.sort(numbers.view("u8")[numbers != numbers.astype("float32")])
    found = 0
    for shift in range(8):
        words = np.sort(np.frombuffer(captured, "u8", (len(captured) - shift) // 8, shift))
        found += 8 * int((known[known.searchsorted(words) % len(known)] == words).sum())
    return printed, len(captured), found


class PlainInstall(PathFinder):
    """Finds none of the packages that the other engines need."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return (
            None if name in ("torch", "cffi", "mpi4py") else super().find_spec(name, path, target)
        )


def plain_then_clear(path):
    sys.meta_path[sys.meta_path.index(PathFinder)] = PlainInstall
    run = capture_training if os.environ["AIOCOLL_RANK"] == "0" else lambda: train()[0]
    plain = run()
    sys.path += path
    os.environ["AIOCOLL_BACKEND"] = "socket"
    return plain, run()


def test_a_plain_install_trains_across_hosts_and_shows_none_of_its_data(tmp_path):
    path = declare(tmp_path, socket=SOCKET)
    with Hosts(2) as hosts:
        env = hosts.meeting()
        with hosts.ranks(plain_then_clear, [0, 0, 1, 1], path, env=env, timeout=110) as job:
            (printed, captured, found), (control, in_control, found_in_control) = job.results()[0]
    assert "world_size=4 backend=zmq" in printed
    assert float(re.search(r"test accuracy: ([\d.]+)%", printed)[1]) >= 75
    assert captured > 10**7 and found == 0
    assert control == printed.replace("zmq", "socket")
    assert found_in_control > in_control / 4
