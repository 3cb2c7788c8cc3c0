"""A build from S3 to S3, against a plain copy of the same files."""

import sys
from functools import partial

import boto3

from benchmarks.llama import generate_llama
from benchmarks.measuring import medians, show, whole_process
from slipway_sandbox import servers
from slipway_sandbox.installer import install_servers
from tests.support.commands import program
from tests.support.models import save_model
from tests.support.server_fixtures import running_alone

# Through this machine, as a pod must, with boto3's own transfers.
COPY = """
import boto3, sys
s3, prefix = boto3.client("s3"), sys.argv[1]
for item in s3.list_objects_v2(Bucket="bench", Prefix=prefix)["Contents"]:
    s3.upload_fileobj(s3.get_object(Bucket="bench", Key=item["Key"])["Body"], "bench", "copy/" + item["Key"])
"""


def measure(scratch):
    install_servers()
    with running_alone(servers.minio, scratch / "minio") as home:
        env = {name: value for name, value in home.exports().items() if name.startswith("AWS_")}
        session = boto3.Session(env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"], region_name="us-east-1")
        (s3 := session.client("s3", endpoint_url=env["AWS_ENDPOINT_URL"])).create_bucket(Bucket="bench")
        for folder in (save_model(scratch / "tiny"), generate_llama(scratch / "1.1B", "1.1B")):
            for path in folder.iterdir():
                s3.upload_file(path, "bench", f"{folder.name}/{path.name}")
                path.unlink()

        def afresh(*command):
            for prefix in ("copy/", "built/"):
                for item in s3.list_objects_v2(Bucket="bench", Prefix=prefix).get("Contents", ()):
                    s3.delete_object(Bucket="bench", Key=item["Key"])
            return whole_process(*command, env=env)

        build = partial(afresh, program("slipway-quantize"))
        start_up, ours, copy = medians(
            partial(build, "s3://bench/tiny", "s3://bench/built"),
            partial(build, "s3://bench/1.1B", "s3://bench/built"),
            partial(afresh, sys.executable, "-c", COPY, "1.1B/"),
        )
    detail = f"{ours.seconds:.1f} s against {copy.seconds:.1f}; {start_up.seconds:.1f} s for a tiny model"
    show("MinIO to MinIO, over a plain copy", ours.seconds / copy.seconds, detail, at_most=1.15)
    show("MinIO to MinIO: peak memory, MB", ours.peak_mb, at_most=600)
