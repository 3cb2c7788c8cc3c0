"""Checks builds in S3 before they are reused, and deletes those that the ledger has given up."""

import logging

from slipway.core.text import list_first
from slipway.ledger.submissions import build_queries, builds
from slipway.ledger.tables import BuildRow, BuildState
from slipway.provider.run import Run
from slipway.storage.formats import MANIFEST_NAME

log = logging.getLogger(__name__)


def claim_sound_builds(run: Run) -> None:
    """Claims the plan's builds. One that is lost or damaged is exchanged for a new one, which `quantize` will make."""
    builds.claim_builds(run.ledger, run.ticket, run.settings)
    claimed = build_queries.builds_of(run.ledger, run.ticket).values()
    if not (damaged := [build for build in claimed if _is_damaged(run, build)]):
        return
    for build in damaged:
        builds.mark_damaged(run.ledger, build)
    unclaimed = builds.drop_damaged_claims(run.ledger, run.ticket)
    builds.claim_builds(run.ledger, run.ticket, run.settings)
    for uri in unclaimed:
        delete_build(run, uri)


def _is_damaged(run: Run, build: BuildRow) -> bool:
    """Compares a listing with the ledger. Damage that leaves the ETag alone is found by the predictor's SHA-256."""
    if build.state is not BuildState.COMPLETE or build.manifest is None:
        return build.state is BuildState.DAMAGED
    store = run.store(build.uri)
    if build.etags:
        found = store.etags()
        wrong = [name for name, etag in build.etags.items() if found.get(name) != etag]
    else:
        sizes = store.sizes()
        wrong = [file.name for file in build.manifest.files if sizes.get(file.name) != file.size]
        wrong += [] if MANIFEST_NAME in sizes else [MANIFEST_NAME]
    if wrong:
        log.warning("%s is missing or changed in %s, so the build will be made again", list_first(wrong), build.uri)
    return bool(wrong)


def delete_build(run: Run, uri: str) -> None:
    run.store(uri).empty()
    builds.mark_deleted(run.ledger, uri)
