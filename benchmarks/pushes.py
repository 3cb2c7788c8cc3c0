"""`slipway push` against boto3's upload of the same files, and what it sends again after being killed."""

import subprocess
import sys
import time
from os import environ

from benchmarks.llama import generate_llama
from benchmarks.measuring import medians, show, whole_process
from slipway.storage.pushes import part_starts
from tests.support.commands import program
from tests.support.serving import eventually
from tests.support.stack import SETTINGS, running_stack

UPLOAD = """
import boto3, pathlib, sys
s3 = boto3.client("s3")
for path in pathlib.Path(sys.argv[1]).iterdir():
    s3.upload_file(path, "bench", path.name)
"""


def measure(scratch):
    folder = generate_llama(scratch / "model", "1.1B")
    size, push = sum(path.stat().st_size for path in folder.iterdir()), (program("slipway"), "push", folder)
    with running_stack(scratch / "sandbox", SETTINGS) as stack:
        stack.s3.create_bucket(Bucket="bench")
        user = {name: value for name, value in stack.exports.items() if name.startswith("SLIPWAY_AIRFLOW")}

        def ours():
            used = whole_process(*push, env=user)
            stack.client.remove_pushes("model")
            return used

        def boto3s():
            used = whole_process(sys.executable, "-c", UPLOAD, folder, env=stack.exports)
            for path in folder.iterdir():
                stack.s3.delete_object(Bucket="bench", Key=path.name)
            return used

        def arrived():
            found = stack.sql("SELECT uri, upload_id FROM slipway_pushed_files WHERE upload_id IS NOT NULL")
            return [
                part["Size"]
                for uri, upload in found
                for part in stack.s3.list_parts(
                    Bucket="slipway-models", Key=uri.split("/", 3)[3] + "data", UploadId=upload
                ).get("Parts", ())
            ]

        def sent_by_a_push():
            sent = []
            stack.client.push(folder, on_progress=lambda doing, done, _: doing == "sending" and sent.append(done))
            return len(sent)

        pushed, uploaded = medians(ours, boto3s, count=11)  # MinIO takes from 7 to 13 s of CPU for the same upload.
        detail = f"{pushed.seconds:.1f} s against {uploaded.seconds:.1f}, for {size / 1e9:.1f} GB"
        show("A push, over boto3's upload", pushed.seconds / uploaded.seconds, detail, at_most=1.15)
        show("A push: peak memory, MB", pushed.peak_mb, f"boto3's: {uploaded.peak_mb:.0f}", at_most=300)
        with subprocess.Popen(push, env=environ | user, stderr=subprocess.DEVNULL) as killed:
            eventually(lambda: sum(arrived()) > size / 2)
            killed.kill()
        time.sleep(3)  # S3 is still storing the parts that it had received whole.
        before = arrived()
        again = sent_by_a_push() - sum(len(part_starts(path.stat().st_size)) for path in folder.iterdir()) + len(before)
        show("After SIGKILL: parts sent that had arrived", again, f"{len(before)} had", at_most=0)
        show("A second push: parts sent", sent_by_a_push(), at_most=0)
