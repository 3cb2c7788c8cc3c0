"""A multipart upload that is written to like a file, with parts in flight in parallel.

boto3's own transfer manager pulls from a file, and would hold a fresh copy of every part in flight.
"""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from botocore.exceptions import BotoCoreError, ClientError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef

PART_BYTES = 8 << 20
_IN_FLIGHT = 6


class PartPool:
    """All the memory and threads that a store's uploads ever use."""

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
