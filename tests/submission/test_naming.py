import re
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.submission.model import Submission
from slipway.submission.naming import service_names, submission_id, version_of

REPOS = st.from_regex(r"[A-Za-z0-9][\w.-]{0,40}/[A-Za-z0-9][\w.-]{0,40}", fullmatch=True).filter(str.isascii)


@pytest.mark.parametrize(
    ("repo", "version", "expected"),
    [
        ("mistralai/Mistral-Small-Instruct-2409", 102, "mistralai-mistral-sma_53415_v102"),
        ("01-ai/Yi-6B", 1, "01-ai-yi-6b_v1"),
    ],
)
def test_ids_are_the_old_platforms(repo, version, expected):
    assert submission_id(repo, version) == expected


@pytest.mark.parametrize(
    ("given_id", "name"),
    [("example-with-reward-_3473_v88", "example-with-reward-3473-v88"), ("01-ai-yi-6b_v1", "m-01-ai-yi-6b-v1")],
)
def test_a_service_is_named_after_its_id(given_id, name):
    assert next(service_names(given_id, "slipway")) == name


@given(REPOS, st.integers(1, 10**6))
def test_an_allotted_id_is_short_legal_and_carries_its_version(repo, version):
    allotted = submission_id(repo, version)
    assert len(allotted) <= 32
    assert version_of(allotted) == version
    assert Submission(model_repo=repo, submission_id=allotted).submission_id == allotted


@given(
    st.lists(st.sampled_from(["a", "Z", "7", "_", "-", ".", "-predictor", "_default"]), max_size=25), st.integers(1, 36)
)
def test_every_service_name_is_one_that_kserve_can_serve(parts, namespace_length):
    names = list(islice(service_names(f"1{''.join(parts)}x", "n" * namespace_length), 3))
    assert len(set(names)) == 3
    for name in names:
        assert re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name)
        assert len(name) <= 52 - namespace_length
        assert len(f"keda-hpa-{name}-predictor") <= 63
        assert not re.search("-predictor|-default", name)
