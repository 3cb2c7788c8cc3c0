"""Carries out evaluations with the platform's S3, ledger and services, and stores and deletes suites."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from threading import Lock

from slipway.core.errors import Code, SlipwayError
from slipway.evaluation.suites.cases import CASES_NAME, Case, SuiteFile, stored_cases
from slipway.evaluation.suites.results import Evaluation, Suite
from slipway.evaluation.suites.runner import Service, SuiteRun, run_suite
from slipway.ledger.accounts.keys import page_token
from slipway.ledger.evals import suites
from slipway.ledger.evals.evaluations import EvalJob, StoredReplies
from slipway.ledger.runs.tickets import require_found
from slipway.ledger.serving.endpoint_queries import pointing_to
from slipway.ledger.serving.routing_queries import headers_for
from slipway.ledger.serving.serving_queries import has_deployed_neighbours
from slipway.ledger.tables import SubmissionRow, SuiteVersionRow
from slipway.provider.hooks import PlatformHook
from slipway.submission.status import Status

_LOOK_EVERY_S = 5
_SPARED = 4
"""A service that others use gets one in this many of the requests that it can take at once."""


def add_suite(platform: PlatformHook, name: str | None, file: SuiteFile, user: str, team: str | None) -> Suite:
    version = suites.begin_adding(platform.ledger, name, file, user, team, platform.settings)
    (store := platform.store(version.uri)).create_bucket()
    store.write(CASES_NAME, file.stored)
    added = suites.finish_adding(platform.ledger, version.id, is_named=bool(name))
    return added.model_copy(update={"warnings": file.warnings})


def delete_expired_suites(platform: PlatformHook) -> None:
    for version in suites.expired(platform.ledger):
        platform.store(version.uri).empty()
        suites.forget(platform.ledger, version)


def evaluate(
    platform: PlatformHook, job: EvalJob, user: str | None, should_stop: Callable[[], bool]
) -> Evaluation | None:
    """None if it was stopped first. Its replies so far are stored."""
    with platform.ledger.reading() as db:
        if not (version := db.get(SuiteVersionRow, job.version)):
            raise SlipwayError(Code.CANCELLED, f"The suite {job.rule.suite} was removed.", "Add it again.")
    store, downloading = platform.store(version.uri), Lock()

    def cases() -> Iterator[Case]:
        with downloading:
            if not (path := Path(scratch, CASES_NAME)).exists():
                store.download(CASES_NAME, path)
        with path.open("rb") as lines:
            yield from stored_cases(lines)

    candidate = _service(platform, job.submission_id, user)
    incumbent, judge = (_service(platform, each, user) if each else None for each in (job.against, version.judge))
    replies = StoredReplies(platform.ledger, version.id)
    with tempfile.TemporaryDirectory(prefix="slipway-suite-") as scratch:
        run = SuiteRun(job.rule, version.digest, version.cases, cases, replies, candidate, incumbent, judge)
        return run_suite(run, should_stop)


def _service(platform: PlatformHook, submission_id: str, user: str | None) -> Service:
    """One that is deployed is asked through the gateway, which wakes it and lets its callers take turns."""
    ledger = platform.ledger

    def look() -> SubmissionRow:
        with ledger.reading() as db:
            row = require_found(db, submission_id)
        if not (row.should_serve or (row.status is Status.PENDING and row.attached)):
            raise SlipwayError(Code.CANCELLED, f"{row.id} was ended while a suite needed it.", "Try again.")
        return row

    @lru_cache(1)
    def headers(_period: int) -> dict[str, str]:
        look()
        if not row.should_serve:
            return headers_for(ledger, row)
        return {"Authorization": f"Bearer {page_token(ledger, user or str(row.owner), row.id)}"}

    row = look()
    with ledger.reading() as db:
        has_endpoint = bool(pointing_to(db, row.id))
    capacity = (row.stress and row.stress.concurrency) or platform.settings.concurrency
    return Service(
        row.id,
        f"{platform.settings.gateway_address}/submissions/{row.id}" if row.should_serve else str(row.service.url),
        lambda: headers(int(time.monotonic() // _LOOK_EVERY_S)),
        max(1, capacity // _SPARED) if has_endpoint or has_deployed_neighbours(ledger, row) else capacity,
        not row.served.generation_params.greedy,
    )
