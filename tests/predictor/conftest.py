from functools import cache

import pytest

from tests.support.calling import Family
from tests.support.repos import quantized
from tests.support.templates import download_templates


@pytest.fixture(scope="session")
def tiny_build(tiny_llama, tmp_path_factory):
    return quantized(tiny_llama, tmp_path_factory.mktemp("build"))


@pytest.fixture(scope="session")
def published_templates(tmp_path_factory):
    return download_templates(tmp_path_factory.mktemp("templates"))


@pytest.fixture(scope="session")
def family(published_templates, tmp_path_factory):
    return cache(lambda name: Family(tmp_path_factory.mktemp(name), published_templates[name]))
