"""Reads an endpoint's kept text from S3, turns it into a suite's case, and deletes it when its time is up."""

import json
from collections import defaultdict
from contextlib import closing
from typing import Any

from slipway.accounts.rights import Rights, team_of
from slipway.core.errors import RefusalError, SlipwayError
from slipway.evaluation.suites.cases import CASES_NAME, SuiteFile, with_case
from slipway.evaluation.suites.reader import read_suite
from slipway.evaluation.suites.results import Suite
from slipway.ledger.evals import suites
from slipway.ledger.serving import texts
from slipway.provider.evals import add_suite
from slipway.provider.hooks import PlatformHook
from slipway.serving.kept_text import KeptText, StoredText
from slipway.serving.requests import RecordedRequest
from slipway.storage.keys import split_uri
from slipway.storage.s3 import storage_errors

_DELETED_AT_ONCE = 1000  # As many as one request to S3 may name.


def read_text(platform: PlatformHook, request_id: str, rights: Rights) -> tuple[KeptText, str]:
    """And its owner."""
    row, owner = texts.require_own(platform.ledger, request_id, rights)
    folder, _, name = row.uri.rpartition("/")
    if (data := platform.store(folder).read(name)) is None:
        raise texts.not_kept()
    return KeptText.of(StoredText.read(data)), owner


def add_case(
    platform: PlatformHook, request: RecordedRequest, name: str, wanted: dict[str, Any], rights: Rights
) -> Suite:
    """`wanted` has the case's `expected` or `assert`, if the user gave one."""
    text, owner = read_text(platform, request.id, rights)
    if not text.chat:
        message = "A suite's cases are chats, and this request was neither a chat completion nor a Response."
        raise RefusalError(409, message, "Write the case into the suite's file.")
    case = text.chat | (wanted or _by_rating(request, text)) | {"description": request.id}
    with closing(platform.ledger.hold_lock(f"suite {name}".encode(), timeout_s=60)):  # Two at once must both be added.
        with platform.ledger.reading() as db:
            version = suites.own_if_there(db, name, rights)
        try:
            file = read_suite(json.dumps(case).encode(), "", version.judge if version else None)
        except SlipwayError as error:
            raise RefusalError(422, error.message.removeprefix("Line 1 (case 1): "), error.remedy) from None
        if version:
            if (stored := platform.store(version.uri).read(CASES_NAME)) is None:
                raise RefusalError(409, f"The suite {name} was removed meanwhile.", "Try again.")
            file = with_case(SuiteFile(stored, version.cases, version.judge), file, request.id)
        return add_suite(platform, name, file, str(rights.user), None if version else team_of(owner))


def _by_rating(request: RecordedRequest, text: KeptText) -> dict[str, Any]:
    """A later version should repeat an answer that was liked, and not one that was disliked."""
    if not request.rating:
        raise RefusalError(422, "That answer has no thumb, so nothing says what is right.", "Give what is expected.")
    grader, value = ("tool-calls", text.tool_calls) if text.tool_calls else ("equals", text.reply.strip())
    return {"assert": [{"type": "not-" * (request.rating == "down") + grader, "value": value}]}


def delete_expired_texts(platform: PlatformHook) -> None:
    after = ""
    while rows := texts.expired(platform.ledger, after, _DELETED_AT_ONCE):
        keys = defaultdict(list)
        for bucket, key in (split_uri(row.uri) for row in rows):
            keys[bucket].append(key)
        with storage_errors("S3"):
            for bucket, names in keys.items():
                platform.s3.delete_objects(bucket, names)
        texts.forget(platform.ledger, rows)
        after = rows[-1].request_id
