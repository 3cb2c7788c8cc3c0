"""`slipway-probe`, which `slipway doctor` runs in a pod of each role, to try what that role needs."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from botocore.exceptions import BotoCoreError, ClientError

from slipway import __version__
from slipway.core.frozen import Frozen
from slipway.installation.rights import Right
from slipway.pod_main import program
from slipway.settings import StorageSettings
from slipway.storage.s3 import connect, encryption_arguments, error_code

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

REPORT_PREFIX = "slipway-probe: "
_NO_SUCH_UPLOAD = "none"
Key = tuple[str, str]
"""With its bucket."""


class Trial(Frozen):
    rights: tuple[Right, ...]
    written: tuple[Key, ...] = ()
    """What other roles have written for this one to read."""
    needs_gpu: bool = False


class Gpu(Frozen):
    name: str
    memory_gib: float
    compute_capability: float


class Outcome(Frozen):
    version: str = __version__
    denied: tuple[Right, ...] = ()
    untried: tuple[Right, ...] = ()
    """There was nothing to read."""
    written: tuple[Key, ...] = ()
    s3_error: str | None = None
    """S3 could not be asked."""
    gpu: Gpu | None = None
    gpu_error: str | None = None


class _NothingToReadError(Exception):
    pass


def try_rights(client: S3Client, trial: Trial, settings: StorageSettings) -> Outcome:
    """It writes only under `_doctor/`, and leaves that for the next role to read."""
    denied, untried, written, s3_error = [], [], list(trial.written), None
    for right in sorted(trial.rights, key=lambda each: each.action != "PutObject"):
        try:
            _use(client, right, written, encryption_arguments(settings))
        except _NothingToReadError:
            untried.append(right)
        except (BotoCoreError, ClientError) as error:
            code = error_code(error) if isinstance(error, ClientError) else None
            if code == "AccessDenied":
                denied.append(right)
            elif code not in ("NoSuchKey", "NoSuchUpload"):
                s3_error = f"{right}: {error}"
                break
    return Outcome(denied=tuple(denied), untried=tuple(untried), written=tuple(written), s3_error=s3_error)


def _use(client: S3Client, right: Right, written: list[Key], encryption: dict[str, Any]) -> None:
    bucket = right.bucket
    key = (right.keys + ("/probe" if right.keys.endswith("*") else "")).replace("*", "_doctor")
    match right.action:
        case "ListBucket":
            client.list_objects_v2(Bucket=bucket, Prefix=right.prefix, MaxKeys=1)
        case "ListBucketMultipartUploads":
            client.list_multipart_uploads(Bucket=bucket, MaxUploads=1)
        case "PutObject":
            client.put_object(Bucket=bucket, Key=key, Body=b"probe", **encryption)
            written.append((bucket, key))
        case "GetObject":
            client.get_object(Bucket=bucket, Key=_key_to_read(client, right, written), Range="bytes=0-0")["Body"].read()
        case "DeleteObject":
            client.delete_object(Bucket=bucket, Key=key)
        case "AbortMultipartUpload":
            client.abort_multipart_upload(Bucket=bucket, Key=key, UploadId=_NO_SUCH_UPLOAD)
        case "ListMultipartUploadParts":
            client.list_parts(Bucket=bucket, Key=key, UploadId=_NO_SUCH_UPLOAD)
        case _:
            raise ValueError(f"There is no way to try {right}.")


def _key_to_read(client: S3Client, right: Right, written: Sequence[Key]) -> str:
    """One that exists, since S3's answer for a missing key depends on the right to list, and not on that to read."""
    keys = [key for bucket, key in written if bucket == right.bucket]
    with suppress(ClientError):
        listed = client.list_objects_v2(Bucket=right.bucket, Prefix=right.prefix).get("Contents", ())
        keys += [each["Key"] for each in listed if each["Size"]]
    if not (matching := [key for key in keys if fnmatchcase(key, right.keys.replace("[", "[[]"))]):
        raise _NothingToReadError
    return matching[0]


def main(find_gpu: Callable[[], Gpu] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="slipway-probe", description=__doc__)
    parser.add_argument("trial", type=Trial.model_validate_json, metavar="TRIAL", help="what to try, as JSON")
    trial = parser.parse_args().trial
    with program("probe"):
        outcome = try_rights(connect(settings := StorageSettings.load()), trial, settings)
        if trial.needs_gpu and find_gpu:
            try:
                outcome = outcome.model_copy(update={"gpu": find_gpu()})
            except Exception as error:  # torch has an error of another kind for each cause.
                outcome = outcome.model_copy(update={"gpu_error": str(error).partition("\n")[0]})
        print(REPORT_PREFIX + outcome.model_dump_json())


if __name__ == "__main__":
    main()
