import pytest

from tests.support.scheduler import World, stand_in


@pytest.fixture
def world(ledger, monkeypatch):
    stand_in(ledger, monkeypatch)
    return World()
