"""A build from S3 to S3, against a plain copy of the same files, and with more threads over slow connections."""

import socket
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from socketserver import ThreadingTCPServer
from threading import Thread
from urllib.parse import urlsplit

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
CONNECTION_BYTES_PER_S = 3e6


def measure(scratch):
    install_servers()
    with running_alone(servers.minio, scratch / "minio") as home:
        bucket = Bucket(home)
        bucket.add(save_model(scratch / "tiny"))
        bucket.add(generate_llama(scratch / "1.1B", "1.1B"))
        against_a_copy(bucket)
        bucket.add(generate_llama(scratch / "sharded", "1.1B", layers=12, file_bytes=170e6))
        with_more_threads(bucket)


class Bucket:
    def __init__(self, home):
        self.env = env = {name: value for name, value in home.exports().items() if name.startswith("AWS_")}
        session = boto3.Session(env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"], region_name="us-east-1")
        self._s3 = session.client("s3", endpoint_url=env["AWS_ENDPOINT_URL"])
        self._s3.create_bucket(Bucket="bench")

    def add(self, folder):
        for path in folder.iterdir():
            self._s3.upload_file(path, "bench", f"{folder.name}/{path.name}")
            path.unlink()

    def afresh(self, *command, **env):
        for prefix in ("copy/", "built/"):
            for item in self._s3.list_objects_v2(Bucket="bench", Prefix=prefix).get("Contents", ()):
                self._s3.delete_object(Bucket="bench", Key=item["Key"])
        return whole_process(*command, env=self.env | env)

    def build(self, name, *flags, **env):
        return self.afresh(program("slipway-quantize"), f"s3://bench/{name}", "s3://bench/built", *flags, **env)


def against_a_copy(bucket):
    start_up, ours, copy = medians(
        partial(bucket.build, "tiny"),
        partial(bucket.build, "1.1B"),
        partial(bucket.afresh, sys.executable, "-c", COPY, "1.1B/"),
    )
    detail = f"{ours.seconds:.1f} s against {copy.seconds:.1f}; {start_up.seconds:.1f} s for a tiny model"
    show("MinIO to MinIO, over a plain copy", ours.seconds / copy.seconds, detail, at_most=1.15)
    show("MinIO to MinIO: peak memory, MB", ours.peak_mb, at_most=600)


def with_more_threads(bucket):
    with throttled(urlsplit(bucket.env["AWS_ENDPOINT_URL"]).port) as url:
        for name, flags in (("plain", []), ("measured", ["--measure"])):
            runs = {n: bucket.build("sharded", *flags, AWS_ENDPOINT_URL=url, OMP_NUM_THREADS=str(n)) for n in (2, 3, 5)}
            for fewer, more in pairwise(runs):
                before, now = runs[fewer], runs[more]
                label = f"throttled, {name}: {more} threads' speed over {fewer}'s"
                detail = f"{now.seconds:.1f} against {before.seconds:.1f} s; {now.peak_mb:.0f} MB"
                show(label, before.seconds / now.seconds, detail, at_least=1.1)


@contextmanager
def throttled(port):
    """An address that passes connections on to that port, and limits the speed of each, as S3 does."""

    def pass_on(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                target.sendall(data)
                time.sleep(len(data) / CONNECTION_BYTES_PER_S)
            target.shutdown(socket.SHUT_WR)

    def handle(client, *_):
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            Thread(target=pass_on, args=(upstream, client), daemon=True).start()
            pass_on(client, upstream)

    class Server(ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 128

    with Server(("127.0.0.1", 0), handle) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
