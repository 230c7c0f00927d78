"""Pauses between retries take no time in these tests."""

from types import SimpleNamespace

import pytest

from muster.providers.aws import lock, pacing


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(pacing, "time", SimpleNamespace(sleep=taken.append))
    monkeypatch.setattr(lock, "time", SimpleNamespace(sleep=taken.append))
    return taken
