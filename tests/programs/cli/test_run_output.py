"""How ``aiocoll run`` passes on what the ranks print."""

import os
import signal
import subprocess

import pytest


def test_lines_are_whole_and_tagged_and_in_order_on_their_own_stream(cli):
    script = cli.script("""
        for i in range(2000):
            print("line", i, "of", rank)
        print("trouble", file=sys.stderr)
    """)
    done = cli.run("run", "-n", 3, script)
    lines = done.stdout.splitlines()
    assert len(lines) == 6000
    for rank in range(3):
        own = [line for line in lines if line.startswith(f"[{rank}] ")]
        assert own == [f"[{rank}] line {i} of {rank}" for i in range(2000)]
    assert sorted(done.stderr.splitlines()) == [f"[{rank}] trouble" for rank in range(3)]


def test_any_bytes_pass_and_a_last_line_needs_no_newline(cli):
    script = cli.script(r"os.write(1, b'\xff\xfe\x00\r\n\nend')")
    done = cli.run("run", "-n", 1, script, text=False)
    assert done.stdout == b"[0] \xff\xfe\x00\r\n[0] \n[0] end\n"


def test_huge_lines_lose_nothing(cli):
    size = 20 * 2**20
    done = cli.run("run", "-n", 2, cli.script(f"print('ab'[rank] * {size})"))
    totals = {"[0] ": 0, "[1] ": 0}
    for line in done.stdout.splitlines():
        totals[line[:4]] += line.count("a" if line.startswith("[0]") else "b")
    assert totals == {"[0] ": size, "[1] ": size}


def test_an_unfinished_line_shows_and_another_stream_does_not_cut_into_it(cli):
    script = cli.script("""
        print("working", end="")
        input()
        print("warning", file=sys.stderr)
        input()
        print("done")
    """)
    job = cli.start("run", "-n", 1, script, stdin=subprocess.PIPE, stderr=subprocess.STDOUT)
    for expected in "[0] working", "\n[0] warning\n":
        assert job.stdout.read(len(expected)) == expected
        print(file=job.stdin, flush=True)
    assert job.stdout.read() == "[0] done\n"


def test_every_redraw_of_a_progress_bar_is_tagged(cli):
    script = cli.script(r"""
        for text in "\r1 of 3", "\r2 of 3\r", "3 of 3\r":
            print(text, end="")
            input()
        print()
    """)
    job = cli.start("run", "-n", 1, script, stdin=subprocess.PIPE)
    for expected in b"[0] \r[0] 1 of 3", b"\r[0] 2 of 3\r", b"[0] 3 of 3\r":
        assert job.stdout.buffer.read(len(expected)) == expected
        print(file=job.stdin, flush=True)
    assert job.stdout.buffer.read() == b"\n"


def test_a_reader_that_leaves_ends_the_job_quietly(cli):
    job = cli.start("run", "-n", 2, cli.script("while True: print('more')"))
    assert job.stdout.readline().endswith("] more\n")
    job.stdout.close()
    assert job.wait(60) == 128 + signal.SIGPIPE
    assert job.stderr.read() == ""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_fails_the_job(cli):
    with open("/dev/full", "w") as full:
        done = cli.run("run", "-n", 1, cli.script("print('result')"), stdout=full)
    assert done.returncode == 1
    assert "cannot write the ranks' output" in done.stderr
