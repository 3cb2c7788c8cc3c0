import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Nothing of the developer's own platform may reach a test, and Airflow reads its home on import.
for name in [name for name in os.environ if name.startswith(("SLIPWAY_", "AWS_", "AIRFLOW", "HF_TOKEN"))]:
    if name != "SLIPWAY_KSERVE_CRD":
        del os.environ[name]
_SCRATCH = tempfile.mkdtemp(prefix="slipway-tests-")
os.environ |= {
    "SLIPWAY_HOME": f"{_SCRATCH}/no-sandbox",
    "AIRFLOW_HOME": f"{_SCRATCH}/airflow",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "TQDM_DISABLE": "1",
}

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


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


@pytest.fixture
def repo(tiny_llama, tmp_path):
    """A sound repo to damage."""
    return shutil.copytree(tiny_llama, tmp_path / "repo")
