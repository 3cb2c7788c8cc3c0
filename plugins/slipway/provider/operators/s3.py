"""The Amazon provider's operators that upload a spec and delete a prefix, under the ledger's checks."""

from typing import Any

from airflow.providers.amazon.aws.operators.s3 import S3CreateObjectOperator, S3DeleteObjectsOperator
from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowException

from slipway.core.errors import Code, SlipwayError
from slipway.ledger.submissions import progress, submission_queries
from slipway.provider.links import ReportLink
from slipway.provider.run import Run, stage
from slipway.storage.formats import SPEC_NAME, Spec
from slipway.storage.keys import spec_uri, split_uri
from slipway.storage.s3 import storage_errors


class UploadSpecOperator(S3CreateObjectOperator):
    """Writes the templates and parameters that the predictor reads, so that none of them enters a manifest."""

    template_fields = ()  # Jinja must never see a submitter's text.
    operator_extra_links = (ReportLink(),)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(s3_key="", data=b"", replace=True, **kwargs)

    def execute(self, context: Context) -> None:
        with stage(context) as run:
            if run.is_deployed():
                return
            row, settings = run.submission(), run.settings
            builds = submission_queries.builds_of(run.ledger, run.ticket)
            uris: dict[str, str] = {kind: build.uri for kind, build in builds.items()}
            images = bool(row.plan and row.plan.takes_images)
            spec = Spec.of(row.served, row.service_name, uris, settings.model_aliases, row.id, images=images)
            uri = spec_uri(settings.model_bucket, settings.installation, row.id, row.attempt, row.shared_service)
            progress.record_spec(run.ledger, run.ticket, uri)
            _use_platforms_hook(self, run)
            self.s3_key, self.data = uri + SPEC_NAME, spec.model_dump_json().encode()
            with run.undo_if_taken_over(run.store(uri).empty), storage_errors(self.s3_key):
                super().execute(context)


class DeleteObjectsOperator(S3DeleteObjectsOperator):
    """Empties one prefix that the ledger has given up, unfinished uploads included."""

    template_fields = ()
    operator_extra_links = (ReportLink(),)

    def __init__(self, *, uri: str, **kwargs: Any) -> None:
        super().__init__(bucket=split_uri(uri)[0], keys=[], **kwargs)
        self.uri = uri

    def execute(self, context: Context) -> None:
        with stage(context) as run:
            _use_platforms_hook(self, run)
            self.keys = run.store(self.uri).prepare_to_empty()
            try:
                with storage_errors(self.uri):
                    super().execute(context)
            except AirflowException as error:  # S3 answers 200 to a batch, and lists the keys that it refused.
                remedy = "Run `slipway doctor`, which tries Airflow's rights in S3, then retry."
                raise SlipwayError(Code.STORAGE_UNAVAILABLE, f"{error}.", remedy) from error


def _use_platforms_hook(operator: BaseOperator, run: Run) -> None:
    """It has Slipway's endpoint and encryption. `hook` is a final cached property."""
    vars(operator)["hook"] = run.s3
