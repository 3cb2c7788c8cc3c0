"""The steps that prepare S3 for a submission."""

from slipway.ledger.submissions import build_queries, progress
from slipway.provider.run import Run
from slipway.storage.formats import SPEC_NAME, Spec
from slipway.storage.keys import spec_uri


def create_buckets(run: Run) -> None:
    """Creates the buckets that are missing. Those that exist need no right to create them."""
    if not run.is_deployed():
        run.check_not_cancelled()
        for bucket in run.buckets:
            run.store(f"s3://{bucket}").create_bucket()


def upload_spec(run: Run) -> None:
    """Writes the templates and parameters that the predictor reads, so that none of them enters a manifest."""
    if run.is_deployed():
        return
    row, settings = run.submission(), run.settings
    uris: dict[str, str] = {kind: build.uri for kind, build in build_queries.builds_of(run.ledger, run.ticket).items()}
    spec = Spec.of(row.served, row.service_name, uris, settings.model_aliases, row.id)
    store = run.store(spec_uri(settings.model_bucket, settings.installation, row.id, row.attempt, row.shared_service))
    progress.record_spec(run.ledger, run.ticket, store.uri)
    with run.undo_if_taken_over(store.empty):
        store.write(SPEC_NAME, spec.model_dump_json().encode())
