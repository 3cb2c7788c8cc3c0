"""A repo in S3: under a prefix, or pushed. It is only ever read."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import tenacity
from botocore.exceptions import BotoCoreError, ClientError

from slipway.core.errors import Code, SlipwayError
from slipway.core.text import quote
from slipway.hub.repo import REVISION, Repo, RepoFile
from slipway.storage.keys import split_uri
from slipway.storage.pushes import LISTING_NAME, Listing
from slipway.storage.s3 import error_code, storage_errors
from slipway.submission.intake.repo_names import pushed_name

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_CHUNK_BYTES = 1 << 20
_MAX_OBJECTS = 1000


class S3Repo(Repo):
    """A prefix's commit is a hash of its objects' ETags, and every read names the ETag that was listed."""

    def __init__(self, name: str, revision: str, client: S3Client) -> None:
        self.name, self._client = name, client
        self._bucket, self._prefix = split_uri(f"{name}/")
        self._objects: dict[str, dict[str, Any]] = {}
        (self._read_listing if pushed_name(name) else self._list_prefix)()
        if revision not in ("main", self.commit):
            message = (
                f"{name} is at {self.commit}, not at {quote(revision)}. S3 has no branches, and it may have changed."
            )
            raise SlipwayError(Code.INCONSISTENT_REPO, message, "Resubmit it without a revision.", field=REVISION)

    def _read_listing(self) -> None:
        with storage_errors(self.name):
            try:
                data = self._client.get_object(Bucket=self._bucket, Key=self._prefix + LISTING_NAME)["Body"].read()
            except self._client.exceptions.NoSuchKey:
                raise SlipwayError(Code.REPO_NOT_FOUND, f"{self.name} has been removed.", "Push it again.") from None
        listing, pushes = Listing.read(data), self._prefix.rsplit("/", 3)[0]
        self._objects = {file: {"Key": f"{pushes}/{each.key}"} for file, each in listing.files.items()}
        self.files = {file: RepoFile(each.size) for file, each in listing.files.items()}
        self.commit = listing.digest[:40]

    def _list_prefix(self) -> None:
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=self._prefix, Delimiter="/"
        )
        listed: dict[str, Any] = {}
        self.folders = []
        with storage_errors(self.name), suppress(self._client.exceptions.NoSuchBucket):
            for page in pages:  # S3 may end one early, as when it passes many deleted versions.
                listed |= {item["Key"].removeprefix(self._prefix): item for item in page.get("Contents", ())}
                self.folders += [
                    each["Prefix"].removeprefix(self._prefix)[:-1] for each in page.get("CommonPrefixes", ())
                ]
                if len(listed) + len(self.folders) > _MAX_OBJECTS:
                    message = f"{self.name} has more than {_MAX_OBJECTS:,} objects at its top level."
                    raise SlipwayError(Code.TOO_LARGE, message, "Put the model under a prefix of its own.")
        etags = {file: item["ETag"] for file, item in sorted(listed.items()) if file}
        self._objects = {file: {"Key": self._prefix + file, "IfMatch": etag} for file, etag in etags.items()}
        self.files = {file: RepoFile(listed[file]["Size"]) for file in etags}
        self.commit = hashlib.sha256(repr(etags).encode()).hexdigest()[:40]
        if not (self.files or self.folders):
            raise self._not_found()

    def read_into(self, name: str, start: int, buffer: memoryview) -> None:
        with storage_errors(f"{self.name}/{name}"):
            try:
                self._read_into(name, start, buffer)
            except ClientError as error:
                if error_code(error) not in ("PreconditionFailed", "NoSuchKey"):
                    raise
                message = f"{name} in {self.name} was changed or deleted while it was read."
                raise SlipwayError(Code.INCONSISTENT_REPO, message, "Resubmit it once the upload has ended.") from None

    # boto3 does not try again once a body has begun.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(BotoCoreError), stop=tenacity.stop_after_attempt(3), reraise=True
    )
    def _read_into(self, name: str, start: int, buffer: memoryview) -> None:
        asked = f"bytes={start}-{start + len(buffer) - 1}"
        answer = self._client.get_object(Bucket=self._bucket, Range=asked, **self._objects[name])
        for chunk in answer["Body"].iter_chunks(_CHUNK_BYTES):
            buffer[: len(chunk)] = chunk
            buffer = buffer[len(chunk) :]

    def _not_found(self) -> SlipwayError:
        remedy = "Name the prefix that holds config.json or adapter_config.json."
        return SlipwayError(Code.REPO_NOT_FOUND, f"There are no files directly under {self.name}/.", remedy)
