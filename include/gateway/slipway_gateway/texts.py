"""Keeps conversations in S3, for endpoints whose owners have turned that on.

An answer that may yet get a thumb down waits in this pod's memory, and is stored only if it does.
"""

from __future__ import annotations

import asyncio
import logging
import random
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from slipway.chat.images import without_images
from slipway.core.errors import SlipwayError
from slipway.ledger.database import Ledger
from slipway.ledger.serving import texts, thumbs
from slipway.serving.feedback import VOTING_TIME
from slipway.serving.gateway_config import GatewayConfig
from slipway.serving.kept_text import StoredText
from slipway.serving.routing import Route
from slipway.settings import StorageSettings
from slipway.storage.keys import split_uri, text_uri
from slipway_gateway.metrics import Metrics
from slipway_gateway.records import Record
from slipway_gateway.routing_table import RoutingCache

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

log = logging.getLogger(__name__)

_EVERY_S = 1
_MOST_HELD_BYTES, _MOST_QUEUED_BYTES = 256 << 20, 64 << 20
_BYTES_AROUND_ONE = 500
_AT_ONCE = 4
_OVERLAP = timedelta(seconds=30)
"""Another pod's clock may differ, and its thumb may be committed late."""


class _Text(NamedTuple):
    request_id: str
    route: Route
    path: str
    request: bytes
    response: bytes
    at: float

    @property
    def size(self) -> int:
        return len(self.request) + len(self.response) + _BYTES_AROUND_ONE


class _Shelf:
    """Texts by their answers' ids, the oldest first."""

    def __init__(self) -> None:
        self.texts, self.size = OrderedDict[str, _Text](), 0

    def put(self, answer_id: str, text: _Text) -> None:
        self.texts[answer_id] = text
        self.size += text.size

    def take(self, answer_id: str | None = None) -> _Text:
        text = self.texts.pop(answer_id or next(iter(self.texts)))
        self.size -= text.size
        return text


class TextKeeper:
    def __init__(self, ledger: Ledger, routing: RoutingCache, metrics: Metrics) -> None:
        self._ledger, self._routing, self._metrics = ledger, routing, metrics
        self._held: dict[tuple[str, datetime], _Shelf] = {}
        """By endpoint. When memory is short, the one that holds most gives way."""
        self._queued, self._looked_at, self._is_failing = _Shelf(), datetime.now(UTC), False
        self._threads = ThreadPoolExecutor(_AT_ONCE, "texts")  # Their own, so that a slow S3 holds up nothing else.

    @staticmethod
    def wants(route: Route, *, has_key: bool) -> bool:
        """Only a key can give a thumb."""
        rule = route.text
        return rule is not None and (has_key if rule.keep == "disliked" else random.random() < rule.share)

    def add(self, record: Record, route: Route, path: str, request: bytes, response: bytes) -> None:
        text = _Text(record.id, route, path, bytes(without_images(request)), response, time.monotonic())
        if route.text and route.text.keep == "sample":
            self._queue(str(record.answer_id), text)
            return
        self._held.setdefault((route.name, route.since), _Shelf()).put(str(record.answer_id), text)
        while sum(each.size for each in self._held.values()) > _MOST_HELD_BYTES:
            max(self._held.values(), key=lambda each: each.size).take()

    async def keep_storing(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_S)
            await self.store()

    async def store(self) -> None:
        self._drop_unwanted()
        loop = asyncio.get_running_loop()
        with suppress(SlipwayError):  # The ledger is down, so these thumbs are asked for again.
            if self._held:
                at = datetime.now(UTC)
                for answer_id in await loop.run_in_executor(
                    self._threads, thumbs.disliked_since, self._ledger, self._looked_at - _OVERLAP
                ):
                    for shelf in (each for each in self._held.values() if answer_id in each.texts):
                        self._queue(answer_id, shelf.take(answer_id))
                self._looked_at = at
        for _ in range(0, len(self._queued.texts), _AT_ONCE):
            batch = {
                key: self._queued.take(key) for key, _ in list(zip(self._queued.texts, range(_AT_ONCE), strict=False))
            }
            writes = (loop.run_in_executor(self._threads, self._write, text) for text in batch.values())
            errors = dict(zip(batch, await asyncio.gather(*writes, return_exceptions=True), strict=True))
            for answer_id, error in errors.items():
                if error:
                    self._queue(answer_id, batch[answer_id])
                    self._warn(error)
            if any(errors.values()):
                return
            self._is_failing = False

    def _queue(self, answer_id: str, text: _Text) -> None:
        self._queued.put(answer_id, text)
        while self._queued.size > _MOST_QUEUED_BYTES:
            self._queued.take()
            self._metrics.unkept.inc()

    def _drop_unwanted(self) -> None:
        keeping = {(each.name, each.since) for each in self._routing.current.endpoints.values() if each.text}
        self._held = {key: shelf for key, shelf in self._held.items() if key in keeping and shelf.texts}
        for shelf in self._held.values():
            while shelf.texts and next(iter(shelf.texts.values())).at < time.monotonic() - VOTING_TIME.total_seconds():
                shelf.take()

    def _write(self, text: _Text) -> None:
        config = self._routing.current.config
        uri = text_uri(config.model_bucket, config.installation, text.route.name, text.request_id)
        if texts.begin_keeping(self._ledger, text.request_id, text.route.name, text.route.since, uri):
            request, response = (each.decode(errors="replace") for each in (text.request, text.response))
            (client, encryption), (bucket, key) = _s3(config), split_uri(uri)
            body = StoredText(path=text.path, request=request, response=response).model_dump_json()
            client.put_object(Bucket=bucket, Key=key, Body=body, **encryption)

    def _warn(self, error: BaseException) -> None:
        if not self._is_failing:  # Only its type, since another error's message could quote the text.
            log.warning("Text is waiting to be kept (%s). Run `slipway doctor`", type(error).__name__)
        self._is_failing = True


@lru_cache(1)
def _s3(config: GatewayConfig) -> tuple[S3Client, dict[str, Any]]:
    import boto3  # Only now, since most installations keep no text.

    from slipway.storage.s3 import CLIENT_CONFIG, encryption_arguments

    # The default session is not safe to share between threads.
    client = boto3.Session().client("s3", config.s3_region, endpoint_url=config.s3_endpoint_url, config=CLIENT_CONFIG)
    return client, encryption_arguments(StorageSettings.model_construct(**dict(config)))
