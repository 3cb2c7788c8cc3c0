"""A multipart upload whose parts someone else sends, to signed addresses."""

from __future__ import annotations

from base64 import b64encode
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from slipway.storage.keys import split_uri
from slipway.storage.pushes import OfferedFile, SignedPart

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_SIGNED_FOR_S = 3600


class SignedUpload:
    """An address is signed for one part's length and checksum, and is void once the upload is complete."""

    def __init__(self, client: S3Client, uri: str, file: OfferedFile) -> None:
        bucket, key = split_uri(uri)
        self._client, self._file = client, file
        self._where: dict[str, Any] = {"Bucket": bucket, "Key": key}

    def begin(self, encryption: dict[str, Any]) -> str:
        return self._client.create_multipart_upload(ChecksumAlgorithm="SHA256", **self._where, **encryption)["UploadId"]

    def arrived(self, upload_id: str) -> dict[int, str] | None:
        """The ETag of each part, by its number. None if the upload was completed or aborted."""
        pages = self._client.get_paginator("list_parts").paginate(UploadId=upload_id, **self._where)
        with suppress(self._client.exceptions.NoSuchUpload):
            return {part["PartNumber"]: part["ETag"] for page in pages for part in page.get("Parts", ())}
        return None

    def is_stored(self) -> bool:
        found = self._client.list_objects_v2(Bucket=self._where["Bucket"], Prefix=self._where["Key"])
        return bool(found.get("Contents"))

    def sign(self, signer: S3Client, upload_id: str, name: str, number: int) -> SignedPart:
        checksum = self._checksum(number)
        fixed = {"PartNumber": number, "ContentLength": self._file.part_size(number), "ChecksumSHA256": checksum}
        url = signer.generate_presigned_url("upload_part", self._where | fixed | {"UploadId": upload_id}, _SIGNED_FOR_S)
        return SignedPart(file=name, number=number, url=url, headers={"x-amz-checksum-sha256": checksum})

    def complete(self, upload_id: str, etags: dict[int, str]) -> None:
        parts: Any = [
            {"PartNumber": number, "ETag": etag, "ChecksumSHA256": self._checksum(number)}
            for number, etag in sorted(etags.items())
        ]
        self._client.complete_multipart_upload(UploadId=upload_id, MultipartUpload={"Parts": parts}, **self._where)

    def abort(self, upload_id: str) -> None:
        self._client.abort_multipart_upload(UploadId=upload_id, **self._where)

    def _checksum(self, number: int) -> str:
        return b64encode(bytes.fromhex(self._file.parts[number - 1])).decode()
