"""Groups that span hosts. Every address beyond loopback here is inside a namespace."""

import os
import subprocess
import sys
import time

import pytest
from hosts import Hosts
from own_addresses import noted_addresses

import aiocoll
from aiocoll import RendezvousError
from aiocoll.testing import Ranks

pytestmark = [pytest.mark.timeout(90), pytest.mark.usefixtures("forked_programs")]

TOKEN = "0123456789abcdef" * 2


@pytest.fixture
def hosts(monkeypatch):
    monkeypatch.delenv("AIOCOLL_TOKEN", raising=False)
    monkeypatch.delenv("AIOCOLL_INSECURE", raising=False)
    with Hosts(2) as made:
        yield made


def join(address, token, **options):
    return aiocoll.join(address=address, token=token, backend="zmq", join_timeout=30, **options)


def meet(address, token, started=lambda: None):
    with noted_addresses() as addresses_of:
        try:
            joining = join(address, token)
            started()
            with joining as group:
                return addresses_of(group)
        except RendezvousError as error:
            return str(error)


def meet_at_each(cases):
    """A case is an address for each rank, a token and a value for AIOCOLL_INSECURE."""
    outcomes = []
    os.environ.pop("AIOCOLL_TOKEN", None)
    for addresses, token, insecure in cases:
        os.environ["AIOCOLL_INSECURE"] = insecure
        outcomes.append(meet(addresses[int(os.environ["AIOCOLL_RANK"])], token))
    return outcomes


def run(hosts, placement, *cases):
    """Return, for each case, what each rank got."""
    with hosts.ranks(meet_at_each, placement, cases) as job:
        return [list(each) for each in zip(*job.results(), strict=True)]


def test_every_kind_of_address_gives_every_rank_one_that_the_others_reach(hosts, tmp_path):
    first, second = hosts.ips
    hosts.name(0, {"head": "127.0.1.1"})
    hosts.name(1, {"head": first})
    outcomes = run(
        hosts,
        [0, 1, 0],
        ([f"{first}:7001"] * 3, TOKEN, ""),
        (["0.0.0.0:7002", f"{first}:7002", "0.0.0.0:7002"], TOKEN, ""),
        (["0.0.0.0:7003", f"{first}:7003", f"{first}:7003"], TOKEN, ""),
        (["head:7004"] * 3, TOKEN, ""),
        ([f"file://{tmp_path}/a"] * 3, TOKEN, ""),
        (["head:7005"] * 3, None, "1"),
        ([f"file://{tmp_path}/b"] * 3, None, "1"),
    )
    assert outcomes == [[[first, second, first]] * 3] * 7


def meet_by_name(address):
    return meet(address, TOKEN, lambda: Ranks.report("started"))


def test_ranks_outlast_a_name_that_leads_nowhere_at_first(hosts):
    def point_at(ip):
        for host in (0, 1):
            hosts.name(host, {"head": ip})

    point_at("10.214.0.1")  # There is no route to it.
    with hosts.ranks(meet_by_name, [0, 1], "head:7001") as job:
        job.expect("started")
        for ip in ("10.213.0.99", hosts.ips[0]):  # Nobody has the first.
            time.sleep(0.3)
            point_at(ip)
        assert job.results() == [hosts.ips] * 2


def test_the_ipv6_wildcard_serves_both_families(hosts):
    hosts.enable_ipv6()
    outcomes = run(
        hosts,
        [0, 1],
        (["[::]:7001", f"[{hosts.ipv6s[0]}]:7001"], TOKEN, ""),
        (["[::]:7002", f"{hosts.ips[0]}:7002"], TOKEN, ""),
    )
    assert outcomes == [[hosts.ipv6s] * 2, [hosts.ips] * 2]


def test_without_a_token_nothing_listens_beyond_loopback(hosts, tmp_path):
    hosts.name(0, {"head": "127.0.1.1"})
    *refused, by_name, by_file = run(
        hosts,
        [0, 0],
        ([f"{hosts.ips[0]}:7001"] * 2, None, ""),
        (["0.0.0.0:7002", "[::]:7002"], None, "0"),
        (["head:7003"] * 2, None, ""),
        ([f"file://{tmp_path}/a"] * 2, None, ""),
    )
    for message in (*refused[0], *refused[1]):
        assert "AIOCOLL_TOKEN" in message and "AIOCOLL_INSECURE=1" in message
    assert by_name == by_file == [["127.0.0.1"] * 2] * 2


def test_a_rank_that_other_hosts_could_not_call_is_named(hosts):
    addresses = ["0.0.0.0:7001", f"{hosts.ips[0]}:7001", "127.0.0.1:7001"]
    [messages] = run(hosts, [0, 1, 0], (addresses, TOKEN, ""))
    assert all("rank 2 joined through loopback" in message for message in messages)


def serve(hosts, address, **env):
    command = (sys.executable, "-m", "aiocoll", "rendezvous", address)
    process = hosts.start(0, *command, env=os.environ | env, stdout=subprocess.PIPE, text=True)
    return process.stdout.readline().strip()


def test_a_rendezvous_on_a_host_without_ranks(hosts, tmp_path):
    address = serve(hosts, "0.0.0.0:0", AIOCOLL_TOKEN=TOKEN)
    assert address.startswith(f"tcp://{hosts.ips[0]}:")
    tokenless = serve(hosts, f"file://{tmp_path}/a")
    wrong, missing, hidden, right = run(
        hosts,
        [1, 1],
        ([address] * 2, TOKEN[::-1], ""),
        ([address] * 2, None, "1"),
        ([tokenless] * 2, TOKEN, ""),
        ([address] * 2, TOKEN, ""),
    )
    assert all("different token" in message for message in wrong)
    assert all("requires a token" in message for message in missing)
    assert all("another host" in message and "no token" in message for message in hidden)
    assert right == [[hosts.ips[1]] * 2] * 2


def wait_for_the_cut(address):
    group = join(address, TOKEN, heartbeat_timeout=1).wait()
    Ranks.report("joined")
    return group.wait_lost().wait(30)


def test_heartbeats_notice_a_cut_in_an_encrypted_link(hosts):
    with hosts.ranks(wait_for_the_cut, [0, 1], f"{hosts.ips[0]}:7001") as job:
        job.expect("joined")
        hosts.cut(1)
        assert job.results() == [[1], [0]]


def count_sockets_in_a_child(addresses):
    def count():
        rows = subprocess.check_output(["ss", "-Htanp"], text=True)
        return rows.count(f"pid={os.getpid()},")

    group = join(addresses[int(os.environ["AIOCOLL_RANK"])], TOKEN).wait()
    if (child := os.fork()) == 0:
        os._exit(count())
    counts = count(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    group.barrier().wait()
    return counts


def test_a_forked_child_lets_go_of_connections_accepted_on_a_wildcard(hosts):
    addresses = ["0.0.0.0:7001", f"{hosts.ips[0]}:7001"]
    with hosts.ranks(count_sockets_in_a_child, [0, 1], addresses) as job:
        assert [(parent > 0, child) for parent, child in job.results()] == [(True, 0)] * 2
