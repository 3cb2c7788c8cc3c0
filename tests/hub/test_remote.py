from contextlib import closing

import pytest

from slipway.core.errors import Code, SlipwayError
from slipway.hub.remote import HubRepo
from slipway_sandbox.home import free_port
from tests.support.hub import TOKEN

WEIGHTS = bytes(range(256)) * 4096


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(WEIGHTS)
    for number in range(9):
        (tmp_path / f"note-{number}.txt").write_text("x")
    return tmp_path


def read_weights(hub, published, revision="main", **options):
    with closing(HubRepo(published.name, revision, endpoint=hub.url, **options)) as repo:
        assert (repo.commit, len(repo.files)) == (published.commit, 10)
        return repo.read("model.safetensors", 0, 8) + repo.read("model.safetensors", 8, len(WEIGHTS))


def test_a_dropped_connection_resumes_where_it_was(hub, folder):
    published = hub.publish(folder, drops=2)
    assert read_weights(hub, published) == WEIGHTS
    assert [start // 1024 for _, start, _ in published.reads] == [0, 0, 512, 768]


def test_rate_limits_and_server_errors_are_waited_out(hub, folder):
    assert read_weights(hub, hub.publish(folder, statuses=[429, 503])) == WEIGHTS


def test_the_token_opens_a_private_repo_and_never_goes_to_the_cdn(hub, folder):
    assert read_weights(hub, hub.publish(folder, private=True), token=TOKEN) == WEIGHTS
    assert {headers["Authorization"] for headers in hub.cdn_headers} == {None}


@pytest.mark.parametrize(
    ("behaviour", "revision", "code"),
    [
        ({"private": True}, "main", Code.REPO_NOT_FOUND),
        ({"statuses": [403]}, "main", Code.REPO_NOT_FOUND),
        ({}, "no-such-branch", Code.REPO_NOT_FOUND),
        ({"gated": True}, "main", Code.REPO_GATED),
        ({"statuses": [429]}, "main", Code.HUB_UNAVAILABLE),
        ({"statuses": [200]}, "main", Code.HUB_UNAVAILABLE),
    ],
)
def test_each_way_of_being_unreadable_has_its_code(hub, folder, behaviour, revision, code):
    with pytest.raises(SlipwayError) as raised:
        read_weights(hub, hub.publish(folder, **behaviour), revision, tries=1)
    assert raised.value.code is code


def test_a_hub_that_is_away_is_retried():
    with pytest.raises(SlipwayError) as raised:
        HubRepo("a/b", "main", endpoint=f"http://127.0.0.1:{free_port()}", tries=1)
    assert (raised.value.code, raised.value.retryable) == (Code.HUB_UNAVAILABLE, True)
