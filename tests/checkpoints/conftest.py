import shutil

import pytest

from tests.checkpoints.fake_hub import FakeHub
from tests.checkpoints.tiny import save_wan


@pytest.fixture(scope="session")
def pristine_wan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wan")
    save_wan(folder)
    return folder


@pytest.fixture
def wan(pristine_wan, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(pristine_wan, tmp_path / "wan")


@pytest.fixture
def fake_hub(monkeypatch, tmp_path):
    """An empty hub. The client's cache is tmp_path/hub."""
    with FakeHub() as hub:
        hub.install(monkeypatch, tmp_path)
        yield hub
