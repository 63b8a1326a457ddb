import json
import logging
import threading
import time

import numpy as np
import pytest
from commands import invoke
from waiting import results

import aiocoll


def test_stats_count_operations_bytes_and_failures(pair):
    results(group.allreduce(np.ones(10, np.float32)) for group in pair)
    results(group.allreduce([np.ones(10, np.float32)]) for group in pair)
    results([pair[0].send(np.ones(3), 1), pair[1].recv(0)])
    for future in [group.broadcast(np.ones(0, f"f{4 + 4 * group.rank}")) for group in pair]:
        with pytest.raises(aiocoll.MismatchError):
            future.wait(30)
    waiting = pair[0].recv(1)

    first, second = (group.stats() for group in pair)
    assert first.operations == {"allreduce": 2, "send": 1, "broadcast": 1, "recv": 1}
    assert second.operations == {"allreduce": 2, "recv": 1, "broadcast": 1}
    assert first.bytes == second.bytes == 40 + 40 + 24
    assert first.failures == second.failures == {"MismatchError": 1}
    assert (first.pending, second.pending) == (1, 0)
    waiting.withdraw()


def test_stats_show_the_straggler(triple):
    early = [triple[0].barrier(), triple[2].barrier()]
    time.sleep(0.5)
    results([*early, triple[1].barrier()])

    waited = triple[0].stats().waited
    assert set(waited) == {1, 2}
    assert waited[1] > 0.25 and waited[1] > waited[2]
    triple[0].close().wait(30)
    assert triple[0].stats().waited == waited


@pytest.fixture
def warnings():
    """The stall warnings so far, and a semaphore that counts them."""
    seen, count = [], threading.Semaphore(0)

    class Handler(logging.Handler):
        def emit(self, record):
            if "has waited" in record.getMessage():
                seen.append(record.getMessage())
                count.release()

    logging.getLogger("aiocoll").addHandler(handler := Handler())
    yield seen, count
    logging.getLogger("aiocoll").removeHandler(handler)


def test_a_stall_is_logged_once_and_names_who_is_missing(make_groups, monkeypatch, warnings):
    seen, count = warnings
    monkeypatch.setenv("AIOCOLL_STALL_SECONDS", " 0.3 ")
    groups = make_groups(3)
    futures = [
        groups[0].allreduce(np.ones(1), key="k"),
        groups[1].allreduce(np.ones(1), key="k"),
        groups[0].send(np.ones(1), 1, tag=7),
        groups[2].recv(0),
    ]
    assert all(count.acquire(timeout=30) for _ in range(3))
    assert not count.acquire(timeout=1)

    assert sum("allreduce with key 'k'" in line and "for rank 2." in line for line in seen) == 2
    assert sum("send to rank 1 with tag 7" in line and "for rank 1." in line for line in seen) == 1
    futures += groups[2].allreduce(np.ones(1), key="k"), groups[1].recv(0, tag=7)
    assert results([*futures, groups[0].send(np.ones(1), 2)])[0].tolist() == [3]


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan"])
def test_a_bad_stall_time_is_refused(monkeypatch, text):
    monkeypatch.setenv("AIOCOLL_STALL_SECONDS", text)
    with pytest.raises(ValueError, match="AIOCOLL_STALL_SECONDS"):
        aiocoll.join()


def begun(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "b"]


def test_traces_are_written_at_close_and_merged(make_groups, monkeypatch, tmp_path):
    folder = tmp_path / "new folder"
    monkeypatch.setenv("AIOCOLL_TRACE", str(folder))
    groups = make_groups(2, name="../a b")
    results(group.allreduce(np.ones(2), key=5) for group in groups)
    with pytest.raises(aiocoll.CollectiveTimeout):
        groups[0].barrier(timeout=0).wait(30)
    groups.close().wait(30)

    first, second = map(begun, sorted(folder.iterdir()))
    allreduce = {"call": "allreduce(float64[2], sum)", "key": 5, "outcome": "ok"}
    barrier = {"call": "barrier()", "outcome": "CollectiveTimeout"}
    assert [event["args"] for event in first] == [allreduce, barrier]
    assert [event["args"] for event in second] == [allreduce]

    merged = tmp_path / "merged.json"
    assert invoke("trace", "-o", str(merged)).exit_code == 0
    assert [(event["pid"], event["name"]) for event in begun(merged)] == [
        (1, "allreduce"),
        (1, "barrier"),
        (2, "allreduce"),
    ]


def test_the_trace_keeps_only_recent_operations(monkeypatch, tmp_path):
    monkeypatch.setenv("AIOCOLL_TRACE", str(tmp_path))
    with aiocoll.join() as group:
        for key in range(10_050):
            group.barrier(key=key).wait(30)
    (path,) = tmp_path.iterdir()
    assert [event["args"]["key"] for event in begun(path)] == list(range(50, 10_050))


def test_a_trace_that_cannot_be_written_is_logged(monkeypatch, tmp_path, log):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AIOCOLL_TRACE", str(tmp_path / "file"))
    with aiocoll.join() as group:
        group.barrier().wait(30)
    assert "cannot write the trace" in log.text


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"traceEvents": [1]}', b"\xff\xfe\x00"])
def test_merging_names_a_file_that_is_not_a_trace(tmp_path, content):
    (tmp_path / "x.trace.json").write_bytes(content)
    result = invoke("trace", str(tmp_path), "-o", str(tmp_path / "out.json"))
    assert result.exit_code == 1 and "x.trace.json is not a trace" in result.output
    assert not (tmp_path / "out.json").exists()


def test_merging_needs_files_and_overwrites_none_of_them(tmp_path):
    assert "found no" in invoke("trace", str(tmp_path)).output
    (source := tmp_path / "x.trace.json").write_text('{"traceEvents": [{"pid": 7}]}')
    assert invoke("trace", str(tmp_path), "-o", str(source)).exit_code == 2
    assert "7" in source.read_text()
