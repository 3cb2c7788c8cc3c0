"""Builds in S3: creates their buckets, checks them before they are reused, and deletes those that are given up."""

import logging

from slipway.core.text import list_first
from slipway.ledger.submissions import builds, submission_queries
from slipway.ledger.tables import BuildRow, BuildState
from slipway.provider.run import Run

log = logging.getLogger(__name__)


def create_buckets(run: Run) -> None:
    """Creates the buckets that are missing. Those that exist need no right to create them."""
    if not run.is_deployed():
        run.check_not_cancelled()
        for bucket in run.buckets:
            run.store(f"s3://{bucket}").create_bucket()


def claim_sound_builds(run: Run) -> None:
    """Claims the plan's builds. One that is lost or damaged is exchanged for a new one, which `quantize` will make."""
    builds.claim_builds(run.ledger, run.ticket, run.settings)
    claimed = submission_queries.builds_of(run.ledger, run.ticket).values()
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
    store, expected = run.store(build.uri), {file.name: file.size for file in build.manifest.files}
    sizes, etags = store.sizes(), store.etags()
    wrong = [
        name
        for name in build.manifest.object_names
        if name not in sizes
        or sizes[name] != expected.get(name, sizes[name])
        or etags.get(name) != build.etags.get(name, etags.get(name))
    ]
    if wrong:
        log.warning("%s is missing or changed in %s, so the build will be made again", list_first(wrong), build.uri)
    return bool(wrong)


def delete_build(run: Run, uri: str) -> None:
    run.store(uri).empty()
    builds.mark_deleted(run.ledger, uri)
