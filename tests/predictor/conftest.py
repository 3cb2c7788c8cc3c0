import pytest

from tests.support.repos import quantized


@pytest.fixture(scope="session")
def tiny_build(tiny_llama, tmp_path_factory):
    return quantized(tiny_llama, tmp_path_factory.mktemp("build"))
