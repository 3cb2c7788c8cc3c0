"""What each role may do in S3. The policies are written from this, and `slipway doctor` tries it."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from typing import Any

from slipway.core.frozen import Frozen
from slipway.installation.site import Role
from slipway.settings import Settings
from slipway.storage.keys import split_uri

Json = dict[str, Any]
_ON_BUCKETS = ("CreateBucket", "ListBucket", "ListBucketMultipartUploads")


class Right(Frozen):
    action: str
    bucket: str
    keys: str = "*"
    """A pattern, in which * stands for any text."""

    @property
    def prefix(self) -> str:
        return self.keys.partition("*")[0]

    def __str__(self) -> str:
        return f"s3:{self.action} on {self.bucket}/{self.keys}".removesuffix("/*" if self.keys == "*" else "")


def rights_of(role: Role, settings: Settings, *, create_buckets: bool = False) -> list[Right]:
    models = [settings.model_bucket]
    both = [settings.model_bucket, settings.reward_bucket]

    def allow(actions: str, buckets: list[str], *folders: str) -> list[Right]:
        patterns = [f"{settings.installation}/{folder}" for folder in folders] or ["*"]
        return [Right(action=a, bucket=b, keys=k) for a, b, k in product(actions.split(), buckets, patterns)]

    sources = [*allow("GetObject", models, "pushes/*"), *_to_read_sources(settings)]
    rights = {
        "airflow": [
            *allow("CreateBucket", both if create_buckets else []),
            *allow("ListBucket ListBucketMultipartUploads", both),
            *allow("GetObject DeleteObject AbortMultipartUpload", both, "*"),
            *allow("PutObject", models, "specs/*", "suites/*", "pushes/*"),
            *allow("ListMultipartUploadParts", models, "pushes/*"),
            *_to_read_sources(settings),
        ],
        "inspector": sources,
        "quantizer": [
            *allow("ListBucket ListBucketMultipartUploads", both),  # To find what an earlier try left.
            *allow("GetObject PutObject AbortMultipartUpload", both, "builds/*"),
            *allow("DeleteObject", both, "builds/*/slipway-journal.json"),
            *allow("GetObject", models, "suites/*"),  # To calibrate on one.
            *sources,
        ],
        "predictor": [
            *allow("ListBucket", both),  # Without it, S3 answers 403 for a missing key.
            *allow("GetObject", both, "builds/*"),
            *allow("GetObject", models, "specs/*"),
        ],
        "gateway": allow("PutObject", models, "texts/*"),
    }
    return list(dict.fromkeys(rights[role]))


def _to_read_sources(settings: Settings) -> list[Right]:
    rights = []
    for source in (*settings.sources, settings.default_reward_repo or ""):
        if source.startswith("s3://"):
            bucket, keys = split_uri(source.rstrip("/").replace("{user}", "*") + "/*")
            read = Right(action="GetObject", bucket=bucket, keys=keys)
            rights += [read, Right(action="ListBucket", bucket=bucket, keys=f"{read.prefix}*")]
    return rights


def policy_of(rights: Iterable[Right], settings: Settings) -> Json:
    """An IAM policy, which MinIO and Ceph take too."""
    region = settings.s3_region or ""
    partition = "aws-cn" if region.startswith("cn-") else "aws-us-gov" if region.startswith("us-gov-") else "aws"
    actions: dict[tuple[str, str], list[str]] = defaultdict(list)
    for right in rights:
        resource, listed = (
            (right.bucket, right.keys) if right.action in _ON_BUCKETS else (f"{right.bucket}/{right.keys}", "*")
        )
        actions[f"arn:{partition}:s3:::{resource}", listed].append(f"s3:{right.action}")
    resources: dict[tuple[tuple[str, ...], str], list[str]] = defaultdict(list)
    for (resource, listed), allowed in actions.items():
        resources[tuple(allowed), listed].append(resource)
    statements: list[Json] = [
        {"Effect": "Allow", "Action": list(allowed), "Resource": named}
        | ({} if listed == "*" else {"Condition": {"StringLike": {"s3:prefix": [listed]}}})
        for (allowed, listed), named in resources.items()
    ]
    if settings.s3_kms_key_id and not settings.s3_endpoint_url:
        writes = any("s3:PutObject" in allowed for allowed in actions.values())
        on_the_key = ["kms:Decrypt", *(["kms:GenerateDataKey"] if writes else [])]
        statements.append({"Effect": "Allow", "Action": on_the_key, "Resource": [settings.s3_kms_key_id]})
    return {"Version": "2012-10-17", "Statement": statements}
