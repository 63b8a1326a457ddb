"""The messages of recovery and status, damaged at random."""

from hypothesis import given, settings
from hypothesis import strategies as st

from aiocoll._control.rendezvous.state import Rendezvous
from aiocoll._control.transport import messages as m

COLUMN = m.Column.pack([b"127.0.0.1"] * 2)
ROSTER = m.Roster("id", COLUMN, (1, 2), COLUMN, COLUMN, COLUMN, COLUMN)
APPLY = m.Apply("g", m.Member(b"127.0.0.1", 2, b"host", b"offer"), 0.5)
REGISTER = m.Register("g", ROSTER, {1: False})
SAMPLES = [
    APPLY,
    m.Claim("g", None, 2, APPLY.member),
    m.Claim("g", None, 3, APPLY.member, "", True),
    m.Claim("g", 1, 2, APPLY.member, "", True),
    m.Full(2),
    m.Watch("g", 1),
    m.Watch("g", 0),
    m.Watch("g", 2, [b""], [b"", b"a"], True, ("id", [0])),
    m.Watch("g", 1, [], [b""], False, ("id", [1])),
    m.Exclude([1], [1]),
    m.Retire(1),
    m.Retired(0, [1]),
    m.Joiners(1),
    m.Recruits([APPLY.member], "127.0.0.1"),
    m.Admission(ROSTER, [None, None], 0),
    m.Admission(ROSTER, [0, None], 1),
    m.Withdraw(True),
    REGISTER,
    m.StatusQuery(),
    m.Overview([("h", 2, [1])], [REGISTER], {"g": 1}),
    m.Query("id", 1),
    m.Report({1: True}, [("barrier", 1.5, [1])]),
    m.Poll(("tag", 1)),
    m.Lacking([1]),
]

quick = settings(max_examples=200, deadline=None, database=None, derandomize=True)


@quick
@given(st.integers(0, 200), st.integers(0, 4), st.binary(max_size=8))
def test_damaged_frames_decode_or_are_rejected(place, cut, noise):
    for sample in SAMPLES:
        frame = m.encode(sample)
        assert m.decode(frame) == sample
        at = len(m.HEADER) + place % (len(frame) - len(m.HEADER))
        for damaged in (frame[:at] + noise, frame[:at] + noise + frame[at + cut :]):
            if message := m.decode(damaged):
                encoded = m.encode(message)
                assert m.encode(m.decode(encoded)) == encoded


@quick
@given(st.lists(st.tuples(st.sampled_from([b"a", b"b", b"c"]), st.sampled_from([None, *SAMPLES]))))
def test_the_rendezvous_takes_messages_in_any_order_and_forgets_peers_that_go(inputs):
    state = Rendezvous()
    for peer, message in [*inputs, (b"a", None), (b"b", None), (b"c", None)]:
        replies = state.disconnected(peer) if message is None else state.receive(peer, message)
        for _, reply in replies:
            assert m.decode(m.encode(reply)) == reply
    assert state.receive(b"d", m.StatusQuery()) == [([b"d"], m.Overview([], [], {}))]
