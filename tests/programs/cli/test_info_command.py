from types import SimpleNamespace

import numpy as np
from commands import invoke

import aiocoll


def test_versions_and_backends_are_listed(cli):
    done = cli.run("info")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"aiocoll {aiocoll.__version__}\n")
    assert f"numpy {np.__version__}" in done.stdout
    assert any(line.startswith("shm ") for line in done.stdout.splitlines())


def test_a_reason_is_shown_word_for_word(monkeypatch):
    reason = "needs a library: pip install '.[extra]'"
    broken = SimpleNamespace(available=False, reason=reason, devices=("cuda", "cpu"))
    monkeypatch.setattr(aiocoll, "backends", lambda: {"other": broken})
    last_line = invoke("info").output.splitlines()[-1]
    assert " ".join(last_line.split()) == f"other no cpu, cuda {reason}"


def test_version(cli):
    assert cli.run("--version").stdout == f"aiocoll {aiocoll.__version__}\n"
