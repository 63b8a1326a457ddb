import os

import pytest

from aiocoll._control import parse_address
from aiocoll._core.errors import RendezvousError
from aiocoll._launch.environment import Placement, discover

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
    assert str(parse_address(text)) == canonical
    assert parse_address(canonical) == parse_address(text)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "no port"),
        ("localhost", "no port"),
        ("[::1]", "no port"),
        ("::1:29500", "brackets"),
        (":29500", "not a host"),
        ("a b:1", "not a host"),
        ("host:65536", "port must be"),
        ("host:-1", "port must be"),
        ("http://host:1", "scheme"),
        ("ipc://", "needs a path"),
        ("ipc:///" + "x" * 200, "at most"),
    ],
)
def test_bad_addresses_say_why(text, reason):
    with pytest.raises(ValueError, match=reason):
        parse_address(text)


def test_nothing_gives_a_group_of_one():
    assert discover(environ={"RANK": " ", "AIOCOLL_TOKEN": ""}) == Placement(0, 1, None, None, None)


def test_arguments_beat_own_variables_which_beat_generic_ones():
    def place(*args, environ):
        found = discover(*args, environ=environ)
        return found.rank, found.world_size, str(found.address)

    assert place(environ=GENERIC) == (2, 3, "tcp://[::1]:63284")
    assert place(environ=GENERIC | OWN) == (1, 2, "tcp://localhost:1")
    assert place(0, 5, environ=GENERIC | OWN) == (0, 5, "tcp://localhost:1")
    assert place(None, 1, environ=GENERIC) == (0, 1, "None")
    assert place(environ=OWN | {"RANK": "junk", "MASTER_PORT": "junk"})[0] == 1


def test_backend_is_normalised_and_the_token_is_not_shown():
    found = discover(environ={"AIOCOLL_BACKEND": " SHM ", "AIOCOLL_TOKEN": "secret"})
    assert (found.backend, found.token) == ("shm", "secret")
    assert "secret" not in repr(found)


@pytest.mark.parametrize("absent", GENERIC)
def test_a_partial_set_names_what_is_missing(absent):
    with pytest.raises(RendezvousError, match=f"missing.*{absent}|{absent} is not"):
        discover(environ=GENERIC | {absent: ""})


@pytest.mark.parametrize(
    ("variable", "value"),
    [("RANK", "x"), ("RANK", "3"), ("RANK", "-1"), ("WORLD_SIZE", "4097"), ("MASTER_PORT", "1e3")],
)
def test_a_bad_value_names_its_variable(variable, value):
    with pytest.raises(ValueError, match=f"^{variable}"):
        discover(environ=GENERIC | {variable: value})


@pytest.mark.parametrize(
    ("name", "value"), [("rank", "0"), ("world_size", True), ("address", 1), ("token", b"x")]
)
def test_a_wrong_type_names_its_argument(name, value):
    with pytest.raises(TypeError, match=name):
        discover(**{name: value}, environ={})
