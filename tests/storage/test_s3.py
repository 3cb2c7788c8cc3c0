"""Stores, the quantizer and the S3 policies, against MinIO."""

import subprocess
import threading
import uuid

import pytest
from botocore.exceptions import ClientError

from slipway.core.errors import Code, SlipwayError
from slipway.settings import Settings
from slipway.storage.cache import NodeCache, S3Address
from slipway.storage.s3 import PART_BYTES, S3Store
from slipway_predictor.cache_tidier import tidy
from slipway_sandbox.home import free_port
from tests.support.commands import program, run
from tests.support.models import save_model
from tests.support.serving import eventually
from tests.support.sites import s3_as


@pytest.fixture
def bucket(minio):
    minio.s3.create_bucket(Bucket=(name := f"test-{uuid.uuid4().hex[:8]}"))
    return name


@pytest.mark.extended
def test_killing_the_quantizer_mid_upload_and_running_it_again_gives_the_same_bytes(minio, hub, bucket, tmp_path):
    repo = hub.publish(save_model(tmp_path, intermediate_size=16_384, num_hidden_layers=4), hold_from=40_000_000)
    env = minio.env | {"HF_ENDPOINT": hub.url}
    retried, clean = (S3Store(minio.s3, f"s3://{bucket}/{name}", Settings()) for name in ("retried", "clean"))
    arguments = [repo.name, retried.uri, "--shard-mb=12"]
    with subprocess.Popen(
        [program("slipway-quantize"), *arguments], env=env | {"AWS_EC2_METADATA_DISABLED": "true"}
    ) as first:
        try:
            eventually(lambda: b"model-00001" in (retried.read("slipway-journal.json") or b"") and retried.unfinished())
        finally:
            first.kill()
    assert retried.read("manifest.json") is None
    kept = minio.s3.head_object(Bucket=bucket, Key="retried/model-00001-of-00003.safetensors")["LastModified"]
    repo.hold_from = None
    second = run("slipway-quantize", *arguments, env=env)
    assert (second.returncode, "Keeping 1 of 3 shards" in second.stderr) == (0, True), second.stderr
    assert run("slipway-quantize", repo.name, clean.uri, "--shard-mb=12", env=env).returncode == 0
    assert {name: retried.read(name) for name in retried.sizes()} == {name: clean.read(name) for name in clean.sizes()}
    assert minio.s3.head_object(Bucket=bucket, Key="retried/model-00001-of-00003.safetensors")["LastModified"] == kept
    assert S3Store(minio.s3, f"s3://{bucket}", Settings()).unfinished() == []


def test_uploads_that_run_at_once_do_not_share_their_connections(minio, bucket):
    store, all_in_flight = S3Store(minio.s3, f"s3://{bucket}/x", Settings()), threading.Barrier(8, timeout=60)

    def meet(**_):
        all_in_flight.wait()

    minio.s3.meta.events.register("before-call.s3.UploadPart", meet)
    try:
        with store.create("a") as first, store.create("b") as second:
            first(bytes(4 * PART_BYTES))
            second(bytes(4 * PART_BYTES))
    finally:
        minio.s3.meta.events.unregister("before-call.s3.UploadPart", meet)
    assert store.sizes() == dict.fromkeys("ab", 4 * PART_BYTES)


def test_a_writer_that_fails_leaves_neither_an_object_nor_an_upload(minio, bucket):
    store = S3Store(minio.s3, f"s3://{bucket}/x", Settings())

    def fail_halfway():
        with store.create("shard") as write:
            write(bytes(20_000_000))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_halfway()
    assert (store.sizes(), store.unfinished()) == ({}, [])


@pytest.mark.parametrize(
    ("role", "action", "key"),
    [
        ("predictor", "put_object", "slipway/builds/x/a"),
        ("quantizer", "put_object", "slipway/specs/x/a"),
        ("quantizer", "delete_object", "slipway/builds/x/a"),
        ("airflow", "put_object", "slipway/builds/x/a"),
        ("airflow", "delete_object", "someone-elses/a"),
    ],
)
def test_each_role_has_no_more_than_its_policy(minio, bucket, role, action, key):
    with pytest.raises(ClientError, match="AccessDenied"):
        getattr(s3_as(minio.home, role, Settings(model_bucket=bucket)), action)(Bucket=bucket, Key=key)


def test_a_bucket_that_refuses_us_is_not_taken_for_a_missing_one(minio, bucket):
    with pytest.raises(SlipwayError) as raised:
        S3Store(s3_as(minio.home, "airflow", Settings()), f"s3://{bucket}", Settings()).bucket_exists()
    assert raised.value.code is Code.STORAGE_UNAVAILABLE


def test_a_predictor_is_told_that_a_key_is_missing(minio, bucket):
    predictor = s3_as(minio.home, "predictor", Settings(model_bucket=bucket))
    store = S3Store(predictor, f"s3://{bucket}/slipway/builds/x", Settings())
    assert (store.read("manifest.json"), store.sizes()) == (None, {})


def test_the_tidier_asks_the_s3_that_the_predictor_used(minio, bucket, tmp_path, monkeypatch):
    for name, value in minio.env.items():
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}" if "ENDPOINT" in name else value)
    address = S3Address(s3_region="us-east-1", s3_endpoint_url=minio.env["AWS_ENDPOINT_URL"])
    minio.s3.put_object(Bucket=bucket, Key="kept/manifest.json", Body=b"{}")
    for name in ("kept", "deleted"):
        with NodeCache(tmp_path, address=address).using(f"s3://{bucket}/{name}/", "", 1, lambda _: None):
            pass
    tidy(NodeCache(tmp_path))
    sizes = [NodeCache(tmp_path).size_of(f"s3://{bucket}/{name}/", "") for name in ("kept", "deleted")]
    assert sizes == [1, None]
