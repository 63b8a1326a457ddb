"""What other threads and Ctrl-C may do while native code makes a result's tensors."""

import signal
import sys
import threading
import weakref

import pytest
from operations_helpers import by_awaiting
from waiting import PATIENCE, assert_usable, results

torch = pytest.importorskip("torch")


def test_many_threads_may_wait_for_one_future(ranks):
    groups = ranks(2)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(30):
            # torch gives up the GIL while native code makes the new tensors.
            futures = [group.allgatherv(torch.ones(1, dtype=torch.bfloat16)) for group in groups]
            got = []
            waiters = [
                threading.Thread(target=lambda f=finish, to=got, of=futures: to.append(f(of)))
                for finish in (results, by_awaiting, by_awaiting)
            ]
            for step in threading.Thread.start, threading.Thread.join:
                list(map(step, waiters))
            assert [list(map(id, each)) for each in got] == [list(map(id, got[0]))] * 3
    finally:
        sys.setswitchinterval(interval)


class WhileBuilding(torch.overrides.TorchFunctionMode):
    """Calls ``meddle(future, tensor)`` once, as native code makes a message's tensor."""

    def __init__(self, groups, meddle):
        self.groups, self.meddle = groups, meddle

    def __torch_function__(self, function, _, args=(), kwargs=None):
        made = function(*args, **kwargs or {})
        if function is torch.Tensor.view and self.meddle and not self.future._seen:
            meddle, self.meddle = self.meddle, None
            meddle(self.future, made)
        return made

    def receive(self):
        while self.meddle:  # The collector may be first.
            self.groups[0].send(torch.ones(2, dtype=torch.bfloat16), 1)
            self.future = self.groups[1].recv(0)
            with self:
                self.future.wait(PATIENCE)


def test_a_message_that_was_built_in_vain_is_reported_once(ranks):
    def as_other_threads(future, tensor):
        # torch gives up the GIL to make a tensor, and to free it.
        future.add_done_callback(id)
        weakref.finalize(tensor, future.done)

    building = WhileBuilding(groups := ranks(2), as_other_threads)
    building.receive()
    assert building.future.result().tolist() == [1, 1]
    assert_usable(groups)
    assert groups[1]._dispatcher.native.pending() == 0


def test_ctrl_c_while_a_message_is_built_loses_neither(ranks):
    building = WhileBuilding(ranks(2), lambda *_: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        building.receive()
    assert building.future.wait(PATIENCE).tolist() == [1, 1]


def test_a_trace_has_the_call_whose_message_is_being_built(ranks):
    def trace(*_):
        outcomes.extend(span.outcome for span in groups[1]._dispatcher.recent())

    outcomes = []
    WhileBuilding(groups := ranks(2), trace).receive()
    assert outcomes.count("pending") == 1
