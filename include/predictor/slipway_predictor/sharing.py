"""A shared service: loads the submissions whose specs are in S3, and gives each request to the one that it names.

They share one engine and one reward model. A restarted or new replica finds them all in S3 by itself.
"""

import asyncio
import logging
import shutil
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from slipway.chat.protocol import ATTACH_PATH, error_body
from slipway.checkpoint.chat_template import no_chat_template
from slipway.core.errors import Code, RefusalError, SlipwayError
from slipway.serving.access import SUBMISSION
from slipway.storage.formats import ADAPTER_CONFIG, ADAPTER_WEIGHTS, SPEC_NAME, Spec
from slipway.storage.store import Store
from slipway_modeling.tokens import Tokens
from slipway_predictor.blame import TEMPLATE_REMEDY, blamed_on, refusing
from slipway_predictor.engines.engine import SharedEngine
from slipway_predictor.files import Fetched, Files
from slipway_predictor.formats import Formats
from slipway_predictor.http.server import pod_app, service_app
from slipway_predictor.http.service import Service
from slipway_predictor.http.workers import Workers
from slipway_predictor.predictor import Predictor
from slipway_predictor.reward import RewardModel

log = logging.getLogger(__name__)
_EVERY_S = 10


class Loading:
    def __init__(self, model: Fetched, engine: SharedEngine, reward: RewardModel | None, files: Files) -> None:
        self._model, self._engine, self._reward, self._files = model, engine, reward, files
        self._formats = WeakKeyDictionary[Formats, object]()
        """With what each was made from. Submissions that have the same share it."""

    def load(self, spec: Spec, held: ExitStack) -> Predictor:
        adapter = self._fetch(spec.adapter_uri, held) if spec.adapter_uri else None
        folder, manifest = adapter or self._model
        small_files = {each for each in manifest.files if each.name not in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
        made_from = small_files, spec.formatter, spec.reward_formatter, spec.chat_template_kwargs
        alike = (each for each, theirs in self._formats.copy().items() if theirs == made_from)
        formats = next(alike, None) or self._new_formats(spec, folder)
        self._formats[formats] = made_from
        with blamed_on("model_repo"):
            engine = self._engine.for_member(spec.name, formats.tokens, folder if adapter else None)
        return Predictor(spec, formats, held.enter_context(closing(engine)))

    def _new_formats(self, spec: Spec, folder: Path) -> Formats:
        with refusing("use the tokenizer or the chat template", TEMPLATE_REMEDY):
            if not (tokens := Tokens(folder, spec.formatter)).chat_template and spec.formatter.native:
                raise no_chat_template("The model")
            return Formats(spec, tokens, self._reward and self._reward.reading(spec.reward_formatter or spec.formatter))

    def _fetch(self, uri: str, held: ExitStack) -> Fetched:
        name = f"adapter-{uuid.uuid4().hex}"
        held.callback(shutil.rmtree, self._files.scratch / name, ignore_errors=True)
        return held.enter_context(self._files.build(uri, "adapter", name))


class LoadedMember(NamedTuple):
    path: str
    """Of its spec."""
    predictor: Predictor
    service: Service
    app: ASGIApp
    held: ExitStack


class Members:
    def __init__(self, specs: Store, load: Callable[[Spec, ExitStack], Predictor], workers: Workers) -> None:
        self._specs, self._load, self._workers = specs, load, workers
        self._loading = defaultdict[str, threading.Lock](threading.Lock)
        self._leaving: list[LoadedMember] = []
        self._tried: set[str] = set()
        self.loaded: dict[str, LoadedMember] = {}

    def attach(self, name: str) -> LoadedMember:
        """Loads its newest spec, unless it has. Whatever fails, the others go on."""
        with self._loading[name]:
            path, present = self._newest().get(name), self.loaded.get(name)
            if present and present.path == path:
                return present
            if not (path and (data := self._specs.read(path))):
                raise SlipwayError(Code.STORAGE_UNAVAILABLE, f"{self._specs.uri} has no spec for it.", "Redeploy it.")
            with ExitStack() as held:
                service = Service(predictor := self._load(spec := Spec.read(data), held), spec, self._workers)
                member = LoadedMember(path, predictor, service, service_app(service, self._workers), held.pop_all())
            self._leaving += [present] if present else []
            self.loaded[name] = member
            return member

    def follow(self) -> None:
        while True:
            try:
                self._catch_up()
            except Exception as error:
                log.warning("Could not follow the specs: %s", SlipwayError.of(error).message)
            time.sleep(_EVERY_S)

    def _catch_up(self) -> None:
        before, newest = self.loaded.copy(), self._newest()
        for member in [each for each in self._leaving if each.service.is_idle]:
            self._leaving.remove(member)
            member.held.close()
        for name in before.keys() - newest.keys():
            with self._loading[name]:
                if self.loaded[name] is before[name]:
                    self._leaving.append(self.loaded.pop(name))
        untried = [name for name, path in newest.items() if path not in self._tried]
        self._tried = set(newest.values())  # One that fails is tried again only when it is asked for.
        for name in untried:
            try:
                self.attach(name)
            except Exception as error:
                log.warning("Could not load %s: %s", name, SlipwayError.of(error).code)

    def _newest(self) -> dict[str, str]:
        paths = (path.split("/") for path in self._specs.walk() if path.endswith(f"/{SPEC_NAME}"))
        return {parts[0]: "/".join(parts) for parts in sorted(paths, key=lambda parts: int(parts[1]))}


def shared_app(members: Members, workers: Workers) -> ASGIApp:
    own = pod_app(workers)

    @own.post(ATTACH_PATH)
    def attach(request: Request) -> Response:
        name = request.headers.get(SUBMISSION, "")
        try:
            predictor = members.attach(name).predictor
            with refusing("use the chat template", TEMPLATE_REMEDY):
                predictor.try_templates()
        except SlipwayError as error:
            return Response(to_json(dict(error.at("deploy"))), 422, media_type="application/json")
        return JSONResponse({"worked_for_others_s": workers.worked_for_others_s(name)})

    async def app_of(scope: Scope) -> ASGIApp:
        if (
            scope["type"] != "http"
            or scope["path"] == ATTACH_PATH
            or not (name := Headers(scope=scope).get(SUBMISSION))
        ):
            return own
        try:
            return (members.loaded.get(name) or await asyncio.to_thread(members.attach, name)).app
        except SlipwayError as error:
            message = f"This replica could not load {name} ({error.code}). Try again shortly."
            return JSONResponse(error_body(scope["path"], RefusalError(503, message)), 503)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await (await app_of(scope))(scope, receive, send)

    return dispatch
