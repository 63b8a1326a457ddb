import pytest


@pytest.fixture
def no_token(monkeypatch):
    monkeypatch.delenv("AIOCOLL_TOKEN", raising=False)
    monkeypatch.delenv("AIOCOLL_INSECURE", raising=False)
