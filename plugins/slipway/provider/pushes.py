"""Takes pushes into the platform's S3, and deletes those that are no longer needed."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

from slipway.core.errors import RefusalError
from slipway.ledger.accounts import pushes
from slipway.ledger.tables import PushedFileRow, PushRow
from slipway.provider.hooks import PlatformHook
from slipway.storage.pushes import DATA_NAME, LISTING_NAME, ListedFile, Listing, OfferedFile, PushRequest, PushState
from slipway.storage.s3 import encryption_arguments, storage_errors
from slipway.storage.signed_upload import SignedUpload

_PARTS_AT_A_TIME = 1024


class _Unfinished(NamedTuple):
    upload: SignedUpload
    upload_id: str
    missing: list[int]


def advance(platform: PlatformHook, request: PushRequest, user: str) -> PushState:
    """Begins, resumes or completes a push. It is safe to repeat, since S3 knows which parts it has."""
    push, rows = pushes.reserve(platform.ledger, request, user, platform.settings)
    if push.is_complete:
        return PushState(model_repo=push.uri)
    platform.store(push.uri).create_bucket()
    names = {row: name for name, row in rows.items() if not row.is_complete}  # Two names may have one content.
    with storage_errors("S3"), ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda row: _advance_file(platform, row, request.files[names[row]]), names)
        wanted = [
            (name, file, number)
            for name, file in zip(names.values(), found, strict=True)
            if file
            for number in file.missing
        ]
        if wanted:
            signer = platform.s3_for_users.get_conn()
            return PushState(
                model_repo=None,
                missing_bytes=sum(request.files[name].part_size(number) for name, _, number in wanted),
                parts=tuple(
                    file.upload.sign(signer, file.upload_id, name, number)
                    for name, file, number in islice(wanted, _PARTS_AT_A_TIME)
                ),
            )
    _complete(platform, push, rows)
    return PushState(model_repo=push.uri)


def _advance_file(platform: PlatformHook, row: PushedFileRow, file: OfferedFile) -> _Unfinished | None:
    client = platform.s3.get_conn()
    upload, upload_id = SignedUpload(client, row.uri + DATA_NAME, file), row.upload_id
    arrived = upload.arrived(upload_id) if upload_id else None
    if upload_id and arrived is not None:
        if missing := [number for number in range(1, len(file.parts) + 1) if number not in arrived]:
            return _Unfinished(upload, upload_id, missing)
        upload.complete(upload_id, arrived)
    elif not (upload_id and upload.is_stored()):
        if not pushes.record_upload(
            platform.ledger, row, upload_id := upload.begin(encryption_arguments(platform.settings))
        ):
            upload.abort(upload_id)
            raise RefusalError(503, "Another request is changing this push.", "Try again.")
        return _Unfinished(upload, upload_id, list(range(1, len(file.parts) + 1)))
    if not pushes.record_complete(platform.ledger, row):
        raise _removed(platform, row)
    return None


def _complete(platform: PlatformHook, push: PushRow, rows: dict[str, PushedFileRow]) -> None:
    files = {
        name: ListedFile(key=row.uri.rpartition("/pushes/")[2] + DATA_NAME, size=row.size)
        for name, row in sorted(rows.items())
    }
    platform.store(push.uri).write(LISTING_NAME, Listing(digest=push.digest, files=files).model_dump_json().encode())
    if not pushes.record_complete(platform.ledger, push):
        raise _removed(platform, push)


def _removed(platform: PlatformHook, row: PushRow | PushedFileRow) -> RefusalError:
    platform.store(row.uri).empty()  # Its deletion may have come before this write.
    return RefusalError(409, "The push was removed while it was under way.", "Push it again.")


def delete_unneeded_pushes(platform: PlatformHook) -> None:
    for row in pushes.mark_unneeded(platform.ledger, platform.settings):
        platform.store(row.uri).empty()
        pushes.forget(platform.ledger, row)
