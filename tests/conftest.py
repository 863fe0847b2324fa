import atexit
import gc
import os
import shutil
import tempfile
from functools import cache

import pytest

from tests.seeds import seed_all

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ANYREEL_CACHE"] = tempfile.mkdtemp(prefix="anyreel-cache-")
atexit.register(shutil.rmtree, os.environ["ANYREEL_CACHE"], ignore_errors=True)


SUITE = "tests/suite/"
TOGETHER = (SUITE, "tests/parallel/")
EARLY = (*TOGETHER, "tests/server/", "tests/tuning/", "tests/workers/", "tests/test_docs.py")

gc.set_threshold(50_000)  # Importing makes millions of objects, and no garbage.


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only its own modules, since a GPU machine may lack the C++ library and the others' packages."""
    if config.option.markexpr != "gpu":
        return None
    files = [collection_path] if collection_path.is_file() else collection_path.rglob("test_*.py")
    return None if any(b"mark.gpu" in file.read_bytes() for file in files) else True


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """With `--dist loadfile`, files that share models, ranks or the stand-in's processes go to one worker."""
    from xdist.scheduler import LoadFileScheduling

    @cache
    def group_of(file):
        if b"standin" in (config.rootpath / file).read_bytes():
            return SUITE
        return next(filter(file.startswith, TOGETHER), file)

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return group_of(super()._split_scope(nodeid))

    return Scheduling(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_collection_modifyitems(items):
    """Long files start early, or one worker would be left with the last of them while a core stands idle."""
    items.sort(key=lambda item: [not item.nodeid.startswith(place) for place in EARLY])


def pytest_collection_finish():
    """Every Generator collects garbage as it closes, which would walk all of torch and Diffusers each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def with_earlier_imports_frozen():
    """Diffusers and torch's compiler import most of themselves on first use."""
    pytest_collection_finish()


@pytest.fixture(scope="module", autouse=True)
def with_the_same_random_fixtures():
    seed_all()


@pytest.fixture(autouse=True)
def with_the_same_random_values():
    seed_all()


@pytest.fixture(autouse=True)
def without_the_developers_settings(monkeypatch):
    from anyreel import settings

    for name in settings.FIELDS:
        monkeypatch.delenv(f"ANYREEL_{name.upper()}", raising=False)
    monkeypatch.delenv("FASTVIDEO_ATTENTION_BACKEND", raising=False)


@pytest.fixture(autouse=True)
def without_earlier_tests_broken_kernels():
    from anyreel.kernels import self_check

    self_check.FAULTS.clear()


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    """The folder of a small Wan checkpoint in which attention, positions and the prompt all matter."""
    from tests.small_models import wan_pipeline

    folder = tmp_path_factory.mktemp("wan")
    wan_pipeline().save_pretrained(folder)
    return folder


@pytest.fixture
def no_loading(monkeypatch):
    """Fails the test if weights are fetched or loaded."""
    from anyreel.engine.runner import Runner

    monkeypatch.setattr(Runner, "_load", lambda *_: pytest.fail("the weights were loaded"))


@pytest.fixture
def loaded():
    """Finds the modules of a class that were built during the test and are not merely meta tensors, oldest first."""
    import weakref

    from torch.nn.modules.module import register_module_module_registration_hook

    built = weakref.WeakValueDictionary()

    def find(name):
        modules = [module for module in built.values() if type(module).__name__ == name]
        return [module for module in modules if not any(weight.is_meta for weight in module.parameters())]

    with register_module_module_registration_hook(lambda parent, *_: built.update({id(parent): parent})):
        yield find
