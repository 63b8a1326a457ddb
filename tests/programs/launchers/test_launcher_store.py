"""Joining through a store, with a dictionary in the place of torch's."""

import itertools
import json
import sys
import time
from types import SimpleNamespace

import pytest

import aiocoll
from aiocoll import lowlevel
from aiocoll._control import token_exchange
from aiocoll._launch.launchers import store as introductions

pytestmark = pytest.mark.timeout(60)


class Store:
    host, port = "127.0.0.1", 29500

    def __init__(self):
        self.values, self.written = {}, []
        self.get = self.values.get

    def delete_key(self, key):
        return self.values.pop(key, None) is not None

    def set(self, key, value):
        self.values[key] = value.encode() if isinstance(value, str) else value
        self.written.append(self.values[key])

    def check(self, keys):
        return all(key in self.values for key in keys)


@pytest.fixture
def store(monkeypatch):
    monkeypatch.delenv("AIOCOLL_TOKEN", raising=False)
    store = Store()
    dist = SimpleNamespace(
        is_initialized=lambda: True,
        get_rank=lambda: 0,
        get_world_size=lambda: 2,
        get_backend=lambda: "gloo",
        distributed_c10d=SimpleNamespace(_get_default_store=lambda: store),
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", dist)
    return store


def join_both(**options):
    joins = [aiocoll.join(rank=rank, join_timeout=20, **options) for rank in range(2)]
    with joins[0] as first, joins[1] as second:
        gathered = [group.allgather_object(group.rank) for group in (first, second)]
        assert [each.wait(20) for each in gathered] == [[0, 1]] * 2


def invitation(store):
    return json.loads(store.written[-1])


@pytest.fixture
def servers(monkeypatch):
    """Makes each rank's peer info name another host, and lists the token servers started."""
    started, hosts, peer_info = [], itertools.count(), introductions._PeerInfo

    class PeerInfo(peer_info):
        def __post_init__(self):
            self.network = str(next(hosts))

    def start(host):
        started.append(token_exchange.TokenServer(host))
        return started[-1]

    monkeypatch.setattr(introductions, "_PeerInfo", PeerInfo)
    monkeypatch.setattr(introductions, "TokenServer", start)
    return started


@pytest.mark.parametrize(("scopes", "start"), [("aa", "ipc://"), ("ab", "tcp://127.0.0.1:")])
def test_ranks_on_one_host_meet_with_no_token(store, monkeypatch, scopes, start):
    monkeypatch.setattr(introductions, "socket_scope", iter(scopes).__next__)
    join_both()
    assert invitation(store)["address"].startswith(start)
    assert invitation(store)["token_server"] is None
    assert len(store.values) == 1


def test_a_token_for_several_hosts_stays_out_of_the_store(store, servers):
    join_both()
    [server] = servers
    assert invitation(store)["token_server"] == [server.port, server.key]
    assert server.token.encode() not in b"".join(store.written)


def test_a_reader_of_the_store_can_neither_get_the_token_nor_join(store, servers, monkeypatch):
    fetch, seen = token_exchange.TokenClient.fetch, []

    def after_a_stranger(self, address, key, waiting):
        # Rank 1's place is still free, and the stranger knows all that was written.
        stranger, tries = token_exchange.TokenClient(), iter(range(20))
        with pytest.raises(StopIteration):
            fetch(stranger, address, key, tries.__next__)
        stranger.key = self.key
        with pytest.raises(StopIteration):
            fetch(stranger, address, key, iter(range(20)).__next__)
        with pytest.raises(aiocoll.RendezvousError, match="requires a token"):
            aiocoll.join(rank=1, address=invitation(store)["address"], join_timeout=20).wait()
        seen.append(address)
        return fetch(self, address, key, waiting)

    monkeypatch.setattr(token_exchange.TokenClient, "fetch", after_a_stranger)
    join_both()
    assert seen


def test_a_rank_that_gets_no_token_says_where_it_asked(store, servers, monkeypatch):
    monkeypatch.setattr(introductions, "_MIN_JOIN_SECONDS", 0.1)
    monkeypatch.setattr(token_exchange, "z85", SimpleNamespace(encode=lambda key: b"unknown"))
    joins = [aiocoll.join(rank=rank, join_timeout=1) for rank in range(2)]
    with pytest.raises(aiocoll.RendezvousError, match="did not send the token from tcp://127"):
        joins[1].wait()
    with pytest.raises(aiocoll.RendezvousError, match="rank 1 of 2 did not arrive"):
        joins[0].wait()


def test_no_peer_info_makes_a_torchrun_on_one_host_give_out_a_token(store, servers, monkeypatch):
    variables = {"LOCAL_WORLD_SIZE": 2, "WORLD_SIZE": 2, "MASTER_PORT": store.port}
    for name, value in {
        **variables,
        "MASTER_ADDR": store.host,
        "TORCHELASTIC_RUN_ID": "job",
    }.items():
        monkeypatch.setenv(name, str(value))
    join_both()
    assert not servers and invitation(store)["address"].startswith("ipc://")


def test_an_integration_joins_afresh_on_a_store_with_stale_keys():
    store = Store()

    def join(rank, timeout=20):
        return lowlevel.join_through_store(
            store, "theirs", rank=rank, world_size=2, join_timeout=timeout
        )

    for rank in range(2):
        with pytest.raises(aiocoll.RendezvousError, match=f"no word from rank {1 - rank}"):
            join(rank, timeout=0.05).wait()
    joins = [join(0), join(1)]
    with joins[0] as first, joins[1] as second:
        assert [first.rank, second.rank] == [0, 1]


def test_the_users_token_stays_out_of_the_store(store):
    join_both(token="hunter2")
    assert b"ipc://" in store.written[-1] and b"hunter2" not in b"".join(store.written)


def test_a_rank_that_gave_up_and_left_its_peer_info_can_try_again(store):
    sys.modules["torch.distributed"].get_world_size = lambda: 3

    def join(rank, timeout=10):
        return aiocoll.join(rank=rank, join_timeout=timeout)

    def written(text, times):
        deadline = time.monotonic() + 10
        while sum(text in value for value in store.written) < times:
            assert time.monotonic() < deadline
            time.sleep(0.005)

    joins = [join(0)]
    written(b"", 1)
    with pytest.raises(aiocoll.RendezvousError, match="no word from"):
        join(1, timeout=0.05).wait()
    joins.append(join(2))
    written(b'"address"', 2)
    with join(1) as retried, joins[0] as first, joins[1] as last:
        assert [first.rank, retried.rank, last.rank] == [0, 1, 2]
    assert b"token" not in b"".join(store.values.values())


def test_join_running_says_that_it_needs_an_address(store):
    with pytest.raises(aiocoll.RendezvousError, match=r"distributed's store.*AIOCOLL_ADDRESS"):
        aiocoll.join_running()
