"""Without a token, a job is its user's alone. Each test runs in a network namespace of its own."""

import os
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import pytest
from commands import invoke, status
from control_helpers import close, form, gather_ranks, on_reactor
from hosts import Hosts
from ports import free_address
from waiting import raised

import aiocoll
from aiocoll._control import parse_address
from aiocoll._control.transport import same_user
from aiocoll._core import reactor
from aiocoll._log import shared_memory
from aiocoll.testing import Ranks, local_groups

pytestmark = [pytest.mark.timeout(90), pytest.mark.usefixtures("no_token")]

TOKEN = "0123456789abcdef" * 2
ALICE, BOB, NOBODY = 61001, 61002, 65534


@pytest.fixture
def hosts():
    with Hosts(1) as made:
        yield made


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        os.chmod(path, 0o1777)
        yield path


def become(uid):
    """Change user, after a first join has imported what that user may not be able to read."""
    aiocoll.join(rank=0, world_size=1).wait().close().wait()
    os.environ.update(HOME="/nonexistent", TMPDIR="/nonexistent")
    reports = os.environ["_AIOCOLL_TESTING_FOLDER"]
    os.chmod(os.path.dirname(reports), 0o711)
    os.chown(reports, uid, uid)
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    return int(os.environ["AIOCOLL_RANK"])


def join(address, rank, **options):
    return aiocoll.join(rank=rank, world_size=2, address=address, join_timeout=3600, **options)


def try_every_way_in(address):
    """Each would wait far longer than the test may run, were it not refused."""
    running = aiocoll.join_running("default", address=address, join_timeout=3600)
    joins = [join(address, 0), join(address, 1), running]
    return [*(str(raised(each, aiocoll.RendezvousError)) for each in joins), refusal(address)]


def refusal(address):
    """Why ``aiocoll status`` fails there, or None."""
    done = invoke("status", address, "--timeout", 30)
    return done.output if done.exit_code else None


def meet_despite_a_stranger(addresses, users):
    """Processes 0 and 1 are the job. Process 2 comes while rank 1's place is free."""
    rank = become(users[int(os.environ["AIOCOLL_RANK"])])
    joins = [join(address, 0) for address in addresses] if rank == 0 else []
    while rank == 0 and not all(map(is_hosted, addresses)):
        time.sleep(0.01)
    Ranks.report("hosted")
    Ranks.hear("try")
    told = []
    if rank == 2:
        told = [each for address in addresses for each in try_every_way_in(address)]
    Ranks.report("tried")
    Ranks.hear("meet")
    if rank == 1:
        joins = [join(address, 1) for address in addresses]
    for group in [each.wait() for each in joins]:
        told.append(group.allgather_object(os.getuid()).wait())
        group.close().wait()
    return told


def is_hosted(address):
    return (status(address) or {}).get("forming")


@pytest.mark.parametrize(("owner", "stranger"), [(0, NOBODY), (ALICE, 0)])
def test_another_user_is_refused_at_every_kind_of_address(hosts, folder, owner, stranger):
    addresses = ["localhost:7001", f"ipc://{folder}/s", f"file://{folder}/f"]
    if hosts.run(0, "ip", "-6", "address", "show", "lo").stdout:
        addresses.append("[::1]:7002")
    with hosts.ranks(meet_despite_a_stranger, [0] * 3, addresses, [owner, owner, stranger]) as job:
        job.expect("hosted")
        job.tell("try")
        job.expect("tried")
        job.tell("meet")
        first, second, told = job.results()
    assert first == second == [[owner] * 2] * len(addresses)
    assert len(told) == 4 * len(addresses)
    for message in told:
        if "file://" in message:
            assert "another user" in message or "Permission denied" in message
        else:
            assert f"belongs to another user (uid {owner})" in message


def meet_with_a_token(address):
    with local_groups(2, backend="zmq"):  # For the imports.
        pass
    rank = become([ALICE, BOB][int(os.environ["AIOCOLL_RANK"])])
    with join(address, rank, token=TOKEN, backend="zmq") as group:
        return group.allgather_object(os.getuid()).wait()


def test_users_who_share_a_token_meet(hosts):
    with hosts.ranks(meet_with_a_token, [0, 0], "localhost:7001") as job:
        assert job.results() == [[ALICE, BOB]] * 2


def ask_across_users(address):
    """Each side in turn would go on with anyone, so only the other side's check can stop it."""
    rank = become([ALICE, BOB][int(os.environ["AIOCOLL_RANK"])])
    check = same_user._is_this_user
    if rank == 0:
        join(address, 0)
        while not is_hosted(address):
            time.sleep(0.01)
    for trusting in (0, 1):
        same_user._is_this_user = (lambda *_: True) if rank == trusting else check
        Ranks.report(f"ready {trusting}")
        Ranks.hear(f"ask {trusting}")
        if rank == 1:
            with pytest.raises(same_user.OtherUserError):
                reactor.spawn(same_user.fetch(parse_address(address))).result()
        Ranks.report(f"asked {trusting}")
        Ranks.hear(f"next {trusting}")


def test_the_rendezvous_and_the_rank_each_check_the_other(hosts):
    with hosts.ranks(ask_across_users, [0, 0], "127.0.0.1:7001") as job:
        for trusting in (0, 1):
            job.expect(f"ready {trusting}")
            job.tell(f"ask {trusting}")
            job.expect(f"asked {trusting}")
            job.tell(f"next {trusting}")
        job.results()


def test_a_rendezvous_in_a_user_namespace_tells_its_user_from_unmapped_ones(hosts):
    as_nobody = ("unshare", f"--map-user={NOBODY}", f"--map-group={NOBODY}")
    if hosts.run(0, *as_nobody, "true").returncode:
        pytest.skip("no user namespaces")
    command = (*as_nobody, sys.executable, "-m", "aiocoll", "rendezvous")
    address = hosts.start(0, *command, stdout=subprocess.PIPE, text=True).stdout.readline().strip()
    with hosts.ranks(ask_status_as, [0, 0], address, [0, BOB]) as job:
        own, other = job.results()
    assert own is None and "another user" in other


def ask_status_as(address, users):
    uid = users[int(os.environ["AIOCOLL_RANK"])]
    become(uid)
    same_user._is_this_user = lambda *_: True  # Leaves the decision to the rendezvous.
    return refusal(address)


@on_reactor
async def test_without_abstract_sockets_the_secret_is_in_a_private_folder(monkeypatch, folder):
    monkeypatch.setattr(same_user, "_ABSTRACT", False)
    monkeypatch.setattr(tempfile, "tempdir", folder)
    private = f"{folder}/aiocoll-{os.geteuid()}"
    channels = await form(2, free_address())
    assert await gather_ranks(channels) == [[b"\0", b"\1"]] * 2
    assert len(os.listdir(private)) == 1 and not os.stat(private).st_mode & 0o077
    await close(*channels)
    assert not os.listdir(private)


def test_shared_memory_is_not_handed_out_on_the_kernels_word_alone():
    """Some versions of gVisor say of every caller that it is the same user."""

    def exchange(part):
        ticket = part[:64]
        with pytest.raises(ConnectionError):
            shared_memory._fetch(ticket[:32] + b"0" * 32)
        os.close(shared_memory._fetch(ticket))
        return [part]

    shared_memory.SharedMemory(SimpleNamespace(rank=0, world_size=2, exchange=exchange)).close()
