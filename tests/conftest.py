import gc
import os
import secrets
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.groups import group_of

# Nothing of the developer's own platform may reach a test, and Airflow reads its home on import.
for name in [name for name in os.environ if name.startswith(("SLIPWAY_", "AWS_", "AIRFLOW", "HF_TOKEN"))]:
    if name not in ("SLIPWAY_KSERVE_CRD", "SLIPWAY_TEST_VLLM"):
        del os.environ[name]
_SCRATCH = tempfile.mkdtemp(prefix="slipway-tests-")
os.environ |= {
    "SLIPWAY_HOME": f"{_SCRATCH}/no-sandbox",
    "AIRFLOW_HOME": f"{_SCRATCH}/airflow",
    "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_hex(32),
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "TQDM_DISABLE": "1",
    "OMP_NUM_THREADS": "1",  # Threads that spin while they wait would take the other worker's core.
}

if _VLLM := os.environ.get("SLIPWAY_TEST_VLLM"):
    os.environ["PATH"] += os.pathsep + str(Path(_VLLM).parent)  # The predictor runs the `vllm` on its path.

pytest_plugins = ["tests.support.server_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if item.get_closest_marker("second_sandbox"):
        assert "plain" in item.fixturenames, "The second sandbox is a plain one."
    for name in {"servers", "vllm"} & set(item.fixturenames):
        item.add_marker(name)
    if {"stack", "browser"} & set(item.fixturenames) and not item.get_closest_marker("journey"):
        item.add_marker("extended")
    item.add_marker(pytest.mark.xdist_group(group_of(item)))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The long groups go first, so that the two workers end together."""
    items.sort(
        key=lambda item: (
            "stack" not in item.fixturenames,
            group_of(item) != "stack",
            "servers" not in item.fixturenames,
            "plain" in item.fixturenames,
        )
    )


def pytest_collection_finish():
    """With torch and Airflow loaded, collecting garbage would take a seventh of the tests' time."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


def pytest_unconfigure():
    shutil.rmtree(_SCRATCH, ignore_errors=True)


@pytest.fixture(scope="session")
def hub():
    from tests.support.hub import LocalHub

    with LocalHub() as server:
        yield server


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.models import save_model

    return save_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def real_build(tmp_path_factory):
    """Gives a real model's measured build in a profile. The tests that use it share a worker, so each is made once."""
    from tests.support.cases import CHAT_MODEL, real_model
    from tests.support.repos import quantized

    return cache(lambda name: quantized(real_model(CHAT_MODEL), tmp_path_factory.mktemp(name), name, measure=True))


@pytest.fixture
def repo(tiny_llama, tmp_path):
    """A sound repo to damage."""
    return shutil.copytree(tiny_llama, tmp_path / "repo")


@pytest.fixture
def tiny(hub, tiny_llama):
    """A repo that no other test has built."""
    return hub.publish(tiny_llama)


@pytest.fixture(scope="session")
def vllm():
    """The path of a real `vllm` program that runs on a CPU."""
    if not _VLLM:
        pytest.skip("SLIPWAY_TEST_VLLM does not name a vLLM")
    return Path(_VLLM)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    from tests.support.release import Release

    return Release(tmp_path_factory.mktemp("release"))


@pytest.fixture
def world(ledger, monkeypatch):
    from tests.support.scheduler import World, stand_in

    stand_in(ledger, monkeypatch)
    return World()
