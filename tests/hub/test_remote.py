import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from slipway.core.errors import Code, SlipwayError
from slipway.hub.hub_repo import HubRepo
from tests.support.hub import TOKEN
from tests.support.serving import serving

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
        ({}, "0" * 40, Code.REPO_NOT_FOUND),
        ({"by_branch_only": ("revision", "tree")}, "0" * 40, Code.REPO_NOT_FOUND),
        ({"gated": True}, "main", Code.REPO_GATED),
        ({"statuses": [429]}, "main", Code.HUB_UNAVAILABLE),
        ({"statuses": [200]}, "main", Code.HUB_UNAVAILABLE),
        ({"address_lifetime_s": -1}, "main", Code.HUB_UNAVAILABLE),
    ],
)
def test_each_way_of_being_unreadable_has_its_code(hub, folder, behaviour, revision, code):
    with pytest.raises(SlipwayError) as raised:
        read_weights(hub, hub.publish(folder, **behaviour), revision, tries=1)
    assert raised.value.code is code


def test_a_hub_that_hangs_up_is_tried_again_and_then_blamed():
    requests = []
    with serving(lambda each: requests.append(each.hang_up())) as url, pytest.raises(SlipwayError) as raised:
        HubRepo("a/b", "main", endpoint=url, tries=3)
    assert (len(requests), raised.value.code, raised.value.retryable) == (3, Code.HUB_UNAVAILABLE, True)


def read_in_blocks(repo):
    """As the quantizer does: eight threads, each with ranges of its own."""
    with ThreadPoolExecutor(8) as threads:
        starts = range(0, len(WEIGHTS), 16_384)
        return b"".join(threads.map(lambda start: repo.read("model.safetensors", start, 16_384), starts))


def test_a_file_is_resolved_once_and_again_only_when_its_address_expires(hub, folder):
    published = hub.publish(folder)
    with closing(HubRepo(published.name, "main", endpoint=hub.url)) as repo:
        assert read_in_blocks(repo) == WEIGHTS
        assert published.resolves == {"model.safetensors": 1}
        hub.expire_addresses(published)
        assert read_in_blocks(repo) == WEIGHTS
        assert published.resolves == {"model.safetensors": 2}


def test_all_threads_wait_as_long_as_the_rate_limit_says(hub, folder):
    published = hub.publish(folder, rate_limit=(1, 2))
    with closing(HubRepo(published.name, "main", endpoint=hub.url, tries=2)) as repo:
        published.window.append(time.monotonic())  # Someone else has used it up.
        assert read_in_blocks(repo) == WEIGHTS
    assert published.resolves == {"model.safetensors": 2}


def test_a_mirror_that_serves_weights_itself_gets_the_token(hub, folder):
    assert read_weights(hub, hub.publish(folder, on_cdn=False, private=True), token=TOKEN) == WEIGHTS


@pytest.mark.parametrize("routes", [("revision",), ("tree",), ("revision", "tree")], ids="+".join)
def test_a_mirror_whose_api_knows_only_branches_is_read_by_branch_and_by_commit(hub, folder, routes):
    published = hub.publish(folder, by_branch_only=routes)
    assert read_weights(hub, published) == read_weights(hub, published, published.commit) == WEIGHTS


def test_a_branch_that_moves_while_it_is_listed_does_not_stand_in_for_its_commit(hub, folder):
    published = hub.publish(folder, by_branch_only=("revision", "tree"), pushed_when_listed=True)
    with pytest.raises(SlipwayError, match=f"files of commit {published.commit}") as raised:
        HubRepo(published.name, "main", endpoint=hub.url)
    assert (raised.value.code, raised.value.retryable) == (Code.HUB_UNAVAILABLE, True)
