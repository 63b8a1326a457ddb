"""The steps that follow a CUDA call's operations are done once, whenever Ctrl-C comes."""

import contextlib
import itertools
import sys
from unittest import mock

import torch

from aiocoll.torch._process_group.gpu import Steps
from aiocoll.torch._process_group.operands import Operands


def test_an_integer_average_is_divided_once():
    def profile(frame, event, _):
        ours = frame.f_globals["__name__"].startswith("aiocoll.")
        if ours and event in ("call", "return", "c_return") and next(places) == place:
            raise KeyboardInterrupt

    gpu = mock.Mock(own_stream=lambda: contextlib.nullcontext(mock.Mock()))
    for place in itertools.count():
        operands, places = Operands(), itertools.count()
        tensor = torch.full((4,), 64)[::2]
        operands.average(operands.output(tensor, read=True), 2)
        operands.used = ()  # They are on the host, and have no streams.
        steps = Steps(gpu, [], operands)
        sys.setprofile(profile)
        with contextlib.suppress(KeyboardInterrupt):
            steps.queue()
        sys.setprofile(None)
        reached = next(places) > place
        assert steps.queue() is not None and tensor.tolist() == [32, 32]
        if not reached:
            break
    assert place > 10
