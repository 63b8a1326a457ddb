"""A link that joins an older connection does not take that connection's end for its peer's."""

import pytest

from aiocoll._control.transport import connections
from aiocoll._control.transport import messages as msg
from aiocoll._control.transport.address import Address
from aiocoll._control.transport.sockets import Options


@pytest.mark.parametrize(
    ("was_up", "patience", "tries_again"),
    [(True, 1, True), (False, 10, True), (False, 1, False)],
    ids=["ended unnoticed", "gave up too soon", "never got through"],
)
def test_a_later_link_tries_a_new_connection_once(monkeypatch, was_up, patience, tries_again):
    dialers, ended = [], []

    class Dialer:
        def __init__(self, address, options, patience, on_frame, on_down, on_up=lambda: None):
            self.patience, self.on_down, self.on_up, self.sent = patience, on_down, on_up, []
            dialers.append(self)

        def send(self, frame):
            self.sent.append(msg.decode(frame))

        def close(self):
            pass

    monkeypatch.setattr(connections, "Dialer", Dialer)
    shared = connections.Connections(options := Options(10), None)

    def dial(name, patience):
        address, ends = Address("tcp", "127.0.0.1", 1), (print, lambda _: ended.append(name))
        shared.dial(address, options, patience, (name, None), *ends).send(b"hello")

    dial("first", 1)
    if was_up:
        dialers[0].on_up()
    dial("later", patience)
    dialers[0].on_down()
    if tries_again:
        assert ended == ["first"]
        assert dialers[1].patience == patience
        assert dialers[1].sent == [msg.Carried(1, b"hello", ("later", None))]
        dialers[1].on_up()
        dialers[1].on_down()
    assert (ended, len(dialers)) == (["first", "later"], 1 + tries_again)
