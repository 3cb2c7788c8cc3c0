import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway.accounts.sources import require_allowed_prefix
from slipway.core.errors import Code, SlipwayError
from slipway.settings import Settings
from slipway.storage.s3_repo import S3Repo
from slipway.submission.intake.validate import validate
from tests.support.ledger import code_of
from tests.support.refusals import refused_with
from tests.support.sites import s3_as

SETTINGS = Settings(sources=["s3://team-models/{user}", "s3://slipway-models/"])
PARTS = st.sampled_from(["ada", "adam", "eve", "..", ".", "", "/", "%2e%2e", "team-models", "slipway-models", "x"])


@given(st.sampled_from(["team-models", "team-models-2", "slipway-models"]), st.lists(PARTS, max_size=4))
def test_a_user_reads_only_under_their_own_prefix(bucket, parts):
    try:
        name = validate({"model_repo": "/".join([f"s3://{bucket}", *parts])}, SETTINGS).accepted().model_repo
        require_allowed_prefix(name, "ada", SETTINGS)
    except SlipwayError:
        assert (bucket, parts) not in (("team-models", ["ada"]), ("team-models", ["ada", "x"]))
    else:
        assert name.split("/")[2:4] == ["team-models", "ada"]
        assert {"..", ".", ""}.isdisjoint(name.split("/")[2:])


@pytest.mark.parametrize(("user", "settings"), [("ada", Settings()), (None, SETTINGS), ("ada/x", SETTINGS)])
def test_by_default_and_without_a_plain_user_nothing_is_allowed(user, settings):
    with refused_with(403, match="SLIPWAY_SOURCES"):
        require_allowed_prefix("s3://team-models/ada/x/model", user, settings)


def test_a_changed_file_is_caught_while_it_is_read_and_makes_a_new_commit(minio):
    minio.s3.create_bucket(Bucket=(bucket := uuid.uuid4().hex))
    name = f"s3://{bucket}/model"
    assert code_of(lambda: S3Repo(name, "main", minio.s3)) is Code.REPO_NOT_FOUND
    for key in ("model/weights", "model/checkpoint-1/weights", "model-2/other"):
        minio.s3.put_object(Bucket=bucket, Key=key, Body=b"0123456789")
    repo = S3Repo(name, "main", minio.s3)
    assert (list(repo.files), repo.read("weights", 2, 3)) == (["weights"], b"234")
    assert S3Repo(name, repo.commit, minio.s3).commit == repo.commit
    minio.s3.put_object(Bucket=bucket, Key="model/weights", Body=b"9876543210")
    assert code_of(lambda: repo.read("weights", 0, 3)) is Code.INCONSISTENT_REPO
    assert code_of(lambda: S3Repo(name, repo.commit, minio.s3)) is Code.INCONSISTENT_REPO
    assert S3Repo(name, "main", minio.s3).commit != repo.commit


def test_a_page_that_s3_ends_early_is_followed_and_only_a_real_thousand_is_too_many(minio, monkeypatch):
    minio.s3.create_bucket(Bucket=(bucket := uuid.uuid4().hex))
    for key in ("a", "b", "c/d"):
        minio.s3.put_object(Bucket=bucket, Key=f"model/{key}", Body=b"x")
    whole, client = (
        S3Repo(f"s3://{bucket}/model", "main", minio.s3),
        s3_as(minio.home, "inspector", Settings(sources=[f"s3://{bucket}"])),
    )
    client.meta.events.register("provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=1))
    paged = S3Repo(whole.name, "main", client)
    assert (list(paged.files), paged.folders, paged.commit) == (["a", "b"], ["c"], whole.commit)
    monkeypatch.setattr("slipway.storage.s3_repo._MAX_OBJECTS", 2)
    assert code_of(lambda: S3Repo(whole.name, "main", client)) is Code.TOO_LARGE
