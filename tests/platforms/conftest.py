import pytest

from tests.platforms.simulation import Machine


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)
