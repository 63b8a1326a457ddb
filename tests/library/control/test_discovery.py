import os
import re
from unittest import mock

import pytest
from commands import discovered, info, status
from ports import free_address
from waiting import eventually, failure, give_up

import aiocoll
from aiocoll import RendezvousError

OWN = {"AIOCOLL_RANK": " 1 ", "AIOCOLL_WORLD_SIZE": "2\n", "AIOCOLL_ADDRESS": " localhost:1 "}
GENERIC = {"RANK": "2", "WORLD_SIZE": "3", "MASTER_ADDR": "::1", "MASTER_PORT": " 29500"}


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        (" localhost:29500 ", "tcp://localhost:29500"),
        ("TCP://Node-1.Example:80/", "tcp://node-1.example:80"),
        ("[0:0::1]:29500", "tcp://[::1]:29500"),
        ("IPC:///tmp/Job", "ipc:///tmp/Job"),
        ("file://job", f"file://{os.path.abspath('job')}"),
    ],
)
def test_addresses_have_a_canonical_form(text, canonical):
    for each in text, canonical:
        assert discovered(OWN | {"AIOCOLL_ADDRESS": each})[2] == canonical


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "no port"),
        ("localhost", "no port"),
        ("[::1]", "no port"),
        ("::1:29500", "brackets"),
        (":29500", "not a host"),
        ("a b:1", "not a host"),
        ("localhost:65536", "port must be"),
        ("localhost:-1", "port must be"),
        ("http://localhost:1", "scheme"),
        ("ipc://", "needs a path"),
        ("ipc:///" + "x" * 200, "at most"),
    ],
)
def test_bad_addresses_say_why(text, reason):
    with pytest.raises(ValueError, match=reason):
        aiocoll.join(world_size=1, address=text)


def test_nothing_gives_a_group_of_one():
    blank = {"RANK": " ", "AIOCOLL_TOKEN": ""}
    assert discovered(blank) == (0, 1, "none")
    assert re.search(r"(?m)^token +none", info(blank))


def test_own_variables_beat_generic_ones():
    assert discovered(GENERIC) == (2, 3, "tcp://[::1]:63284")
    assert discovered(GENERIC | OWN) == (1, 2, "tcp://localhost:1")
    assert discovered(OWN | {"RANK": "junk", "MASTER_PORT": "junk"})[0] == 1


def test_arguments_beat_variables():
    with mock.patch.dict(os.environ, GENERIC), aiocoll.join(world_size=1) as alone:
        assert (alone.rank, alone.world_size) == (0, 1)
        assert "address=" in str(failure(alone.grow()))
    address = free_address()
    with mock.patch.dict(os.environ, GENERIC | OWN, AIOCOLL_ADDRESS=address):
        join = aiocoll.join(rank=0, world_size=5)
    forming = [{"name": "default", "world_size": 5, "missing": [1, 2, 3, 4]}]
    assert eventually(lambda: (status(address) or {}).get("forming") == forming)
    give_up([join])


def test_backend_is_normalised_and_the_token_is_not_shown():
    variables = {"AIOCOLL_BACKEND": " ZMQ ", "AIOCOLL_TOKEN": "secret"}
    with mock.patch.dict(os.environ, variables), aiocoll.join() as group:
        assert group.backends == {"cpu": "zmq"} and "secret" not in repr(group)
    assert re.search(r"(?m)^token +set", shown := info(variables)) and "secret" not in shown


def join_with(variables):
    with mock.patch.dict(os.environ, variables):
        aiocoll.join()


@pytest.mark.parametrize("absent", GENERIC)
def test_a_partial_set_names_what_is_missing(absent):
    with pytest.raises(RendezvousError, match=f"missing.*{absent}|{absent} is not"):
        join_with(GENERIC | {absent: ""})


@pytest.mark.parametrize(
    ("variable", "value"),
    [("RANK", "x"), ("RANK", "3"), ("RANK", "-1"), ("WORLD_SIZE", "4097"), ("MASTER_PORT", "1e3")],
)
def test_a_bad_value_names_its_variable(variable, value):
    with pytest.raises(ValueError, match=f"^{variable}"):
        join_with(GENERIC | {variable: value})


@pytest.mark.parametrize(
    ("name", "value"), [("rank", "0"), ("world_size", True), ("address", 1), ("token", b"x")]
)
def test_a_wrong_type_names_its_argument(name, value):
    with pytest.raises(TypeError, match=name):
        aiocoll.join(**{name: value})
