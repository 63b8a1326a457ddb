"""Plugins are found through real entry points, and packages keep to their boundaries."""

import importlib.util
import subprocess
import sys
import sysconfig
import textwrap
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from commands import invoke
from internals.faults import before, give_up_on
from internals.limits import set_limits
from waiting import PATIENCE, assert_usable, failure

import aiocoll
import aiocoll.backend
import aiocoll.testing
from aiocoll.testing import Ranks, local_groups


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a distribution whose entry point ``extra`` derives from the example backend."""

    def install(body="pass", prelude="", entry="extra_plugin:Extra"):
        info = tmp_path / "extra_plugin-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: extra-plugin\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[aiocoll.backends]\nextra = {entry}\n")
        members = textwrap.indent(textwrap.dedent(body), "    ")
        (tmp_path / "extra_plugin.py").write_text(
            f"from socket_backend import SocketBackend\n{prelude}\n"
            f"class Extra(SocketBackend):\n    priority = 1000\n{members}\n"
        )
        monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("extra_plugin", None)


def test_auto_takes_a_third_party_of_higher_priority(install):
    install()
    with local_groups(2, backend="shm"):
        assert "extra_plugin" not in sys.modules
    assert aiocoll.backends()["extra"] == aiocoll.BackendInfo(True, None, ("cpu",))
    with local_groups(2) as groups:
        assert groups[0].backends == {"cpu": "extra"}
        assert_usable(groups)


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [
        ({"prelude": "import not_installed_anywhere"}, "not_installed_anywhere"),
        ({"prelude": "raise SystemExit('bye')"}, "bye"),
        ({"prelude": "import asyncio; raise asyncio.CancelledError"}, "CancelledError"),
        ({"prelude": "def ("}, "SyntaxError"),
        ({"entry": "no_such_module:Extra"}, "no_such_module"),
        ({"entry": "extra_plugin:Nothing"}, "Nothing"),
        ({"entry": "extra_plugin"}, "does not name a class"),
        ({"entry": "100% nonsense"}, "100% nonsense"),
        ({"body": "api_version = 999"}, "999"),
        ({"body": "api_version = None"}, "no api_version"),
        ({"body": "priority = 2**70"}, "priority"),
        ({"body": "devices = ('cpu', None)"}, "devices"),
        ({"body": "devices = 'cpu'"}, "devices"),
        ({"body": r"unavailable = classmethod(lambda cls: 'no\n\udcff.so')"}, r"no \udcff.so"),
        ({"body": "unavailable = classmethod(lambda cls: 'no such card')"}, "no such card"),
        ({"body": "unavailable = classmethod(lambda cls: 1 / 0)"}, "ZeroDivisionError"),
    ],
)
def test_a_broken_plugin_is_listed_and_harms_nothing(install, plugin, reason):
    install(**plugin)
    found = aiocoll.backends()
    assert not found["extra"].available and reason in found["extra"].reason
    assert found["shm"].available
    shown = invoke("info", catch_exceptions=False).output.splitlines()
    assert [line.split()[:2] for line in shown if reason in line and "extra " in line] == [
        ["extra", "no"]
    ]
    with local_groups(2) as groups:
        assert groups[0].backends == {"cpu": "shm"}
    error = failure(aiocoll.join(backend="extra"))
    assert isinstance(error, aiocoll.BackendUnavailableError) and reason in str(error)


def declare(folder, package, content):
    (folder / f"{package}-1.dist-info").mkdir()
    (folder / f"{package}-1.dist-info/METADATA").write_text(f"Name: {package}\nVersion: 1\n")
    (folder / f"{package}-1.dist-info/entry_points.txt").write_bytes(content)


def test_a_name_that_two_packages_claim_is_given_to_neither(install, tmp_path):
    install()
    declare(tmp_path, "rival", b"[aiocoll.backends]\nEXTRA = rival:Extra\n")
    declare(tmp_path, "echo", b"[aiocoll.backends]\nshm = aiocoll_shm:ShmBackend\n")
    found = aiocoll.backends()
    assert not found["extra"].available
    assert "extra_plugin (extra_plugin:Extra) and rival (rival:Extra)" in found["extra"].reason
    with local_groups(2) as groups:
        assert groups[0].backends == {"cpu": "shm"}


@pytest.mark.parametrize("stale", ["Extra_Plugin", "extra.plugin", "extra-plugin"])
@pytest.mark.parametrize("beside", [False, True])
def test_a_stale_copy_under_another_spelling_is_passed_over(install, tmp_path, stale, beside):
    install()
    folder = tmp_path if beside else tmp_path / "later"
    sys.path.append(str(folder))
    info = folder / f"{stale}-{'0.12' if beside else '2.0'}.dist-info"
    info.mkdir(parents=True)
    (info / "entry_points.txt").write_text("[aiocoll.backends]\nExtra = old_module:Extra\n")
    assert aiocoll.backends()["extra"] == aiocoll.BackendInfo(True, None, ("cpu",))


def test_a_backend_is_found_by_any_spelling_of_its_name(install, tmp_path):
    install()
    declare(tmp_path, "other", b"[aiocoll.backends]\nMy_Plug = extra_plugin:Extra\n")
    for name in "my_plug", "My-Plug", "my.plug":
        with local_groups(2, backend=name) as groups:
            assert groups[0].backends == {"cpu": "my_plug"}


@pytest.mark.parametrize("content", [b"no section", b"[a]\nb\n", b"[a]\nb=c\nb=d\n", b"\xff"])
def test_a_damaged_package_hides_no_backend(install, tmp_path, content):
    install()
    intact = aiocoll.backends()
    declare(tmp_path, "damaged", content)
    assert aiocoll.backends() == intact and intact["extra"].available


def join_three(folder, **options):
    place = {"world_size": 3, "address": f"file://{folder}/a"}
    return [aiocoll.join(rank=rank, **place, **options) for rank in range(3)]


def assert_all_fall_back(folder):
    with ExitStack() as stack:
        groups = [stack.enter_context(each) for each in join_three(folder)]
        assert [group.backends for group in groups] == [{"cpu": "shm"}] * 3
        assert_usable(groups)


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("error", ["OSError", "SystemExit"])
@pytest.mark.parametrize("late", [False, True])
def test_a_failure_to_open_on_one_rank_reaches_all(install, tmp_path, log, culprit, error, late):
    install(f"""
        def __init__(self, context):
            if context.rank != {culprit} or {late}:
                super().__init__(context)
            if context.rank == {culprit}:
                if {late}:
                    self.close()
                raise {error}("no cable")
    """)
    for each in map(failure, join_three(tmp_path, backend="extra")):
        assert isinstance(each, aiocoll.BackendError)
        assert f"rank {culprit}" in str(each) and "no cable" in str(each)
    assert not aiocoll.is_initialized() and not log.messages

    assert_all_fall_back(tmp_path)
    assert len(log.messages) == 3
    for message in log.messages:
        assert f"'extra' failed to open on rank {culprit}" in message and "no cable" in message
        assert "falls back to 'shm'" in message


@pytest.mark.parametrize("reaction", ["pass", "raise OSError('wrapped')", "context.exchange(b'')"])
def test_ranks_fall_back_in_step_when_an_engine_hides_the_failure(install, tmp_path, reaction):
    install(f"""
        def __init__(self, context):
            if context.rank == 0:
                raise OSError("no cable")
            try:
                context.exchange(b"")
            except Exception:
                {reaction}

        def close(self):
            pass
    """)
    assert_all_fall_back(tmp_path)


def test_an_exchange_carries_any_bytes(install, tmp_path):
    install(r"""
        def __init__(self, context):
            for length in range(12):
                parts = [b"\xff" * length + end for end in (b"", b"-", b"+")]
                assert context.exchange(parts[context.rank]) == parts
            super().__init__(context)
    """)
    with local_groups(3, backend="extra") as groups:
        assert_usable(groups)


def test_the_last_error_gives_every_reason(install, tmp_path, monkeypatch):
    def refuse(self, context):
        raise OSError(f"{type(self).__name__} {'lacks a cable' if context.rank else 'is unwell'}")

    install()
    declare(tmp_path, "third", b"[aiocoll.backends]\nthird = not_installed_anywhere:Third\n")
    for name in set(aiocoll.backends()) - {"extra", "shm", "third"}:
        declare(tmp_path, f"rival_{name}", f"[aiocoll.backends]\n{name} = a:B\n".encode())
    aiocoll.backends()
    monkeypatch.setattr("socket_backend.SocketBackend.__init__", refuse)
    before(monkeypatch, "sharing memory", refuse)
    for error in map(failure, join_three(tmp_path)):
        assert isinstance(error, aiocoll.BackendError)
        for name, kind in ("extra", "Extra"), ("shm", "SharedMemory"):
            assert (
                f"{name!r} failed to open on rank 0: OSError: {kind} is unwell; "
                f"on ranks 1, 2: OSError: {kind} lacks a cable"
            ) in str(error)
        assert "third, on ranks 0, 1, 2: it failed to load" in str(error)
    with aiocoll.join() as alone:
        assert alone.allgather_object("works").wait() == ["works"]


def chosen_backend():
    with aiocoll.join() as group:
        return group.backends["cpu"]


def test_auto_takes_only_what_every_rank_has(install, tmp_path):
    install()
    sys.path.remove(str(tmp_path))  # Or both ranks would inherit it.
    variables = [{}, {"PYTHONPATH": str(tmp_path)}]
    assert Ranks.run(chosen_backend, 2, env=variables.__getitem__) == ["shm", "shm"]


def test_ranks_that_ask_for_different_backends(install, tmp_path):
    install()
    place = {"world_size": 2, "address": f"file://{tmp_path}/a"}
    joins = [aiocoll.join(rank=r, backend=b, **place) for r, b in enumerate(["shm", "extra"])]
    for error in map(failure, joins):
        assert isinstance(error, aiocoll.BackendUnavailableError)
        assert "rank 0 for 'shm'" in str(error) and "rank 1 for 'extra'" in str(error)


def test_shm_says_why_it_is_unavailable_off_linux(monkeypatch):
    aiocoll.backends()
    monkeypatch.setattr(sys, "platform", "darwin")
    info = aiocoll.backends()["shm"]
    assert not info.available and "Linux" in info.reason


def sources(package):
    return list(Path(importlib.util.find_spec(package).origin).parent.rglob("*.py"))


def test_the_core_names_no_plugin_module():
    modules = [f"aiocoll_{name}" for name in ("shm", "gloo", "ucc", "nccl", "mpi", "zmq")]
    texts = {path: path.read_text() for path in sources("aiocoll")}
    assert texts and [path for path in texts if any(m in texts[path] for m in modules)] == []


def test_importing_starts_nothing_and_loads_nothing_optional():
    script = """
        import sys, threading, aiocoll
        print(threading.active_count(), {"aiocoll_shm", "torch", "cupy", "trio"} & set(sys.modules))
    """
    assert Ranks.run(script, 1) == ["1 set()\n"]


def test_the_import_is_refused_with_the_gil_off():
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        arguments = ["-X", "gil=0", "-c", "import aiocoll"]
    else:
        arguments = ["-c", "import sys; sys._is_gil_enabled = lambda: False; import aiocoll"]
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=60)
    assert "ImportError: aiocoll needs the GIL" in ended.stderr


EXPORTS = {
    aiocoll: """
        BackendError BackendInfo BackendUnavailableError CollectiveError CollectiveTimeout Future
        Group GroupClosedError Join MismatchError PeerLostError ReduceOp RendezvousError
        Stats WithdrawnError backends destroy_group get_group is_initialized join join_running
        DeviceGroups join_devices Spawn SpawnError spawn register_type
        Channel RemoteError Scope Service
    """,
    aiocoll.backend: """
        API_VERSION DONE Backend Buffer Call Context Done ExitHold Gpu Outcome
        SharedMemoryBackend StreamBackend closed_in_forks filter_socket open_descriptors
        preload_torch socket_ends
    """,
    aiocoll.testing: "Conformance LocalGroups Ranks distributed_fixture local_groups",
}


@pytest.mark.parametrize("module", EXPORTS, ids=lambda module: module.__name__)
def test_export_lists(module):
    assert sorted(module.__all__) == sorted(EXPORTS[module].split())
    assert all(hasattr(module, name) for name in module.__all__)  # Some load on first use.
    public = {
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and not isinstance(value, type(sys))
    }
    assert public == set(module.__all__)


@pytest.mark.parametrize("given_up", [False, True])
def test_an_engine_is_blamed_only_if_the_others_had_not_given_its_rank_up(
    install, monkeypatch, given_up
):
    install()
    set_limits(monkeypatch, blame_seconds=PATIENCE if given_up else 0)
    failed = threading.Event()

    def start(self, call):
        if self.context.rank == 1:
            call.finish(BrokenPipeError("the peer hung up"))
            failed.set()

    with local_groups(2, backend="extra", heartbeat_timeout=2 * PATIENCE) as groups:
        monkeypatch.setattr("socket_backend.SocketBackend.start", start)
        futures = [group.allreduce(np.ones(100_000)) for group in groups]
        assert failed.wait(PATIENCE)
        if given_up:
            give_up_on(groups[0], [1])
        expected = aiocoll.PeerLostError if given_up else aiocoll.BackendError
        assert [type(failure(each)) for each in futures] == [aiocoll.PeerLostError, expected]
