"""A store under a prefix in S3. Large files are written as multipart uploads, with several parts in flight.

boto3's own transfer manager pulls from a file, and would hold a fresh copy of every part in flight.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from slipway.core.errors import Code, SlipwayError
from slipway.settings import StorageSettings
from slipway.storage.keys import split_uri
from slipway.storage.store import Write

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef

PART_BYTES = 8 << 20
_IN_FLIGHT = 6
log = logging.getLogger(__name__)
_DEFAULT_REGIONS = (None, "us-east-1", "aws-global")
CLIENT_CONFIG = Config(
    signature_version="s3v4",  # The default for signed addresses is an older one, which does not sign a length.
    connect_timeout=10,
    read_timeout=60,
    max_pool_connections=48,
    retries={"mode": "standard", "total_max_attempts": 4},
)


class PartPool:
    """All the memory and threads that one upload uses."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(_IN_FLIGHT, thread_name_prefix="upload")
        self.buffers: SimpleQueue[bytearray] = SimpleQueue()
        for _ in range(_IN_FLIGHT + 2):
            self.buffers.put(bytearray(PART_BYTES))


class Upload:
    def __init__(self, client: S3Client, bucket: str, key: str, pool: PartPool, arguments: dict[str, Any]) -> None:
        self._client, self._pool = client, pool
        created = client.create_multipart_upload(Bucket=bucket, Key=key, ChecksumAlgorithm="CRC32", **arguments)
        self._where: dict[str, Any] = {"Bucket": bucket, "Key": key, "UploadId": created["UploadId"]}
        self._parts: list[Future[CompletedPartTypeDef]] = []
        self._buffer: bytearray | None = None
        self._filled = 0

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            if self._buffer is None:
                self._buffer, self._filled = self._pool.buffers.get(), 0
            count = min(len(rest), PART_BYTES - self._filled)
            memoryview(self._buffer)[self._filled : self._filled + count] = rest[:count]
            self._filled, rest = self._filled + count, rest[count:]
            if self._filled == PART_BYTES:
                self._send()

    def complete(self) -> None:
        self._send()
        parts = [part.result() for part in self._parts]
        self._client.complete_multipart_upload(MultipartUpload={"Parts": parts}, **self._where)

    def abort(self) -> None:
        if self._buffer is not None:
            self._pool.buffers.put(self._buffer)
        # A part that lands after the abort would stay, and be billed.
        wait(self._parts)
        with suppress(BotoCoreError, ClientError):
            self._client.abort_multipart_upload(**self._where)

    def _send(self) -> None:
        for part in self._parts[-2 * _IN_FLIGHT :]:
            if part.done():
                part.result()  # Stop at a failed part, not at the end of the shard.
        if self._buffer is not None:
            self._parts.append(self._pool.threads.submit(self._put, len(self._parts) + 1, self._buffer, self._filled))
            self._buffer = None

    def _put(self, number: int, buffer: bytearray, length: int) -> CompletedPartTypeDef:
        try:
            body: Any = buffer if length == PART_BYTES else buffer[:length]
            stored = self._client.upload_part(PartNumber=number, Body=body, ChecksumAlgorithm="CRC32", **self._where)
        finally:
            self._pool.buffers.put(buffer)
        return {"PartNumber": number, "ETag": stored["ETag"], "ChecksumCRC32": stored["ChecksumCRC32"]}


def connect(settings: StorageSettings) -> S3Client:
    with storage_errors("S3"):
        return boto3.client(
            "s3", region_name=settings.s3_region, endpoint_url=settings.s3_endpoint_url, config=CLIENT_CONFIG
        )


def encryption_arguments(settings: StorageSettings) -> dict[str, Any]:
    arguments = {"ServerSideEncryption": settings.s3_encryption, "SSEKMSKeyId": settings.s3_kms_key_id}
    return {name: value for name, value in arguments.items() if value}


def error_code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


@contextmanager
def storage_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (Boto3Error, BotoCoreError, ClientError) as error:
        remedy = "Run `slipway doctor`, which tries S3 and each role's rights in it, then retry."
        raise SlipwayError(Code.STORAGE_UNAVAILABLE, f"Could not use {what}: {error}.", remedy) from error


class S3Store:
    def __init__(self, client: S3Client, uri: str, settings: StorageSettings) -> None:
        self.bucket, prefix = split_uri(uri)
        # The slash keeps v1 from matching v10.
        self.prefix = f"{prefix.strip('/')}/".lstrip("/")
        self.uri = f"s3://{self.bucket}/{self.prefix}"
        self._client = client
        self._encryption = encryption_arguments(settings)
        self._idle_pools: SimpleQueue[PartPool] = SimpleQueue()

    def bucket_exists(self) -> bool:
        """Raises if access is denied, since that does not mean that the bucket is missing."""
        with storage_errors(f"the bucket {self.bucket}"):
            try:
                self._client.head_bucket(Bucket=self.bucket)
            except ClientError as error:
                if error_code(error) in ("404", "NoSuchBucket"):
                    return False
                raise
        return True

    def create_bucket(self) -> None:
        """Unless it exists, or another run has just created it."""
        if self.bucket_exists():
            return
        region: Any = self._client.meta.region_name
        # S3 refuses a constraint that names its default region.
        place: Any = {"CreateBucketConfiguration": {"LocationConstraint": region}}
        with storage_errors(f"the bucket {self.bucket}"), suppress(self._client.exceptions.BucketAlreadyOwnedByYou):
            self._client.create_bucket(Bucket=self.bucket, **({} if region in _DEFAULT_REGIONS else place))

    def read(self, name: str) -> bytes | None:
        with storage_errors(self.uri + name):
            try:
                return self._client.get_object(Bucket=self.bucket, Key=self.prefix + name)["Body"].read()
            except self._client.exceptions.NoSuchKey:
                return None

    def write(self, name: str, data: bytes) -> None:
        with storage_errors(self.uri + name):
            self._client.put_object(Bucket=self.bucket, Key=self.prefix + name, Body=data, **self._encryption)

    @contextmanager
    def _part_pool(self) -> Iterator[PartPool]:
        """S3 limits each connection's speed, so uploads that run at once do not share theirs."""
        try:
            pool = self._idle_pools.get_nowait()
        except Empty:
            pool = PartPool()
        try:
            yield pool
        finally:
            self._idle_pools.put(pool)

    @contextmanager
    def create(self, name: str) -> Iterator[Write]:
        with storage_errors(self.uri + name), self._part_pool() as pool:
            upload = Upload(self._client, self.bucket, self.prefix + name, pool, self._encryption)
            try:
                yield upload.write
                upload.complete()
            except BaseException:
                upload.abort()
                raise

    def download(self, name: str, target: Path) -> None:
        with storage_errors(self.uri + name):
            self._client.download_file(self.bucket, self.prefix + name, str(target))

    def sizes(self) -> dict[str, int]:
        return {name: item["Size"] for name, item in self._objects().items()}

    def walk(self) -> list[str]:
        return list(self._objects())

    def etags(self) -> dict[str, str]:
        """An object's ETag changes when it is overwritten with other bytes."""
        return {name: item["ETag"] for name, item in self._objects().items()}

    def _objects(self) -> dict[str, dict[str, Any]]:
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.prefix)
        return {item["Key"].removeprefix(self.prefix): item for item in self._items(pages, "Contents")}

    def folders(self) -> list[str]:
        """The URIs of the prefixes one level down."""
        paginator = self._client.get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=self.bucket, Prefix=self.prefix, Delimiter="/")
        return [f"s3://{self.bucket}/{item['Prefix']}" for item in self._items(pages, "CommonPrefixes")]

    def delete(self, names: Iterable[str]) -> None:
        with storage_errors(self.uri):
            for name in names:
                self._client.delete_object(Bucket=self.bucket, Key=self.prefix + name)

    def empty(self) -> None:
        """Removes all under the prefix, unfinished uploads included."""
        self.delete(key.removeprefix(self.prefix) for key in self.prepare_to_empty())

    def prepare_to_empty(self) -> list[str]:
        """Aborts the unfinished uploads, and returns the keys to delete."""
        if not self.prefix:
            raise ValueError(f"{self.uri} is a whole bucket")
        for name in self.abort_unfinished():
            log.info("Aborted the upload of %s%s", self.uri, name)
        for name in (names := self.walk()):
            log.info("Deleting %s%s", self.uri, name)
        return [self.prefix + name for name in names]

    def unfinished(self) -> list[dict[str, Any]]:
        # MinIO matches no prefix but a whole key, and without one lists the uploads of every bucket.
        paginator = self._client.get_paginator("list_multipart_uploads")
        keys = {upload["Key"] for upload in self._items(paginator.paginate(Bucket=self.bucket), "Uploads")}
        return [
            upload
            for key in sorted(keys)
            if key.startswith(self.prefix)
            for upload in self._items(paginator.paginate(Bucket=self.bucket, Prefix=key), "Uploads")
            if upload["Key"] == key
        ]

    def abort_unfinished(self) -> list[str]:
        uploads = self.unfinished()
        with storage_errors(self.uri):
            for upload in uploads:
                try:
                    self._client.abort_multipart_upload(
                        Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )
                except self._client.exceptions.NoSuchUpload:
                    continue
        return [upload["Key"].removeprefix(self.prefix) for upload in uploads]

    def _items(self, pages: Iterable[Any], key: str) -> list[dict[str, Any]]:
        with storage_errors(self.uri):
            try:
                return [item for page in pages for item in page.get(key, [])]
            except self._client.exceptions.NoSuchBucket:
                return []
