import json
import shlex
import subprocess
import sys

from snippets import Page

page = Page("docs/cli.md")


@page.in_test("-m package.train")
def run(block, tmp_path):
    (tmp_path / "package").mkdir()
    for script in "train.py", "package/train.py":
        (tmp_path / script).write_text("import sys; print(sys.argv[1:])")
    expected = [f"[{rank}] {args}" for rank in range(4) for args in (["--epochs", "3"], [])]
    assert sorted(block.shell(tmp_path).splitlines()) == sorted(expected)


@page.in_test("aiocoll check")
def check(block, tmp_path):
    # These take long, so they are only parsed. Each backend's own tests run the whole suite.
    short = {end: f"{end} --help" for end in ("gloo", "--device cuda", '{n}"')}
    short["reductions --only leaks"] = "exit"
    output = block.replacing(short).shell(tmp_path)
    assert output.count("Usage:") == 3


@page.in_test("aiocoll rendezvous")
def rendezvous(block):
    for line in block.replacing({":29500": ":0"}).text.splitlines():
        command = [sys.executable, "-m", *shlex.split(line, comments=True)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                address = server.stdout.readline()
            finally:
                server.terminate()
        assert address.startswith("tcp://")
        assert int(address.rpartition(":")[2]) > 0
        assert server.returncode == 0


@page.in_test("aiocoll trace")
def trace(block, tmp_path):
    script = "import aiocoll\nwith aiocoll.join() as group: group.barrier().wait()"
    (tmp_path / "train.py").write_text(script)
    block.replacing({"-n 4": "-n 2"}).shell(tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["name"] == "barrier"}) == 2


@page.in_test("aiocoll bench")
def bench(block, tmp_path):
    # Each job takes seconds, so the rest are only parsed. The command's own tests run their like.
    short = {end: f"{end} --help" for end in ("--json", "broadcast.png")}
    short |= {"\naiocoll run -n 4 -m aiocoll bench": "\naiocoll run -n 1 -m aiocoll bench --help"}
    short |= {"bench      ": "bench -e 32 --seconds 0 "}
    output = block.replacing(short).shell(tmp_path)
    assert output.count("Usage:") == 3
    assert "busbw" in output
