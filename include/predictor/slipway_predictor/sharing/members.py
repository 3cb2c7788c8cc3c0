"""Keeps a shared service's submissions as its specs in S3 say. So a restart or a new replica needs no push."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from starlette.types import ASGIApp

from slipway.core.errors import Code, SlipwayError
from slipway.storage.formats import SPEC_NAME, Spec
from slipway.storage.store import Store
from slipway_predictor.http.server import service_app
from slipway_predictor.http.service import Service
from slipway_predictor.http.workers import Workers
from slipway_predictor.predictor import Predictor

log = logging.getLogger(__name__)

_EVERY_S = 10


class Member(NamedTuple):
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
        self._leaving: list[Member] = []
        self._tried: set[str] = set()
        self.loaded: dict[str, Member] = {}

    def attach(self, name: str) -> Member:
        """Loads its newest spec, unless it has. Whatever fails, the others go on."""
        with self._loading[name]:
            path, present = self._newest().get(name), self.loaded.get(name)
            if present and present.path == path:
                return present
            if not (path and (data := self._specs.read(path))):
                raise SlipwayError(Code.STORAGE_UNAVAILABLE, f"{self._specs.uri} has no spec for it.", "Redeploy it.")
            with ExitStack() as held:
                service = Service(predictor := self._load(spec := Spec.read(data), held), spec, self._workers)
                member = Member(path, predictor, service, service_app(service, self._workers), held.pop_all())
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
