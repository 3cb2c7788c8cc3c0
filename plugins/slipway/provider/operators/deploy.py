"""The task that starts a submission's service."""

from airflow.sdk import BaseOperator, Context

from slipway.cluster.api import Resource
from slipway.cluster.changes import service_manifest
from slipway.core.errors import Code, SlipwayError
from slipway.evaluation.gate.sharing import attach
from slipway.ledger.serving import services
from slipway.ledger.serving.service_tokens import headers_for
from slipway.ledger.submissions import build_queries, builds
from slipway.ledger.tables import SubmissionRow
from slipway.provider.links import ReportLink
from slipway.provider.operators.pod_log import copy_predictor_log
from slipway.provider.run import Run, stage
from slipway.provider.waiting.quota import waiting_for_quota
from slipway.provider.waiting.service import await_service, explain_failure


class DeployOperator(BaseOperator):
    """Creates or joins an InferenceService, and waits until it is ready or it is known why it will not be."""

    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context, event: object = None, until: float | None = None) -> None:
        with stage(context) as run:
            if not run.is_deployed():
                self._create(run, row := run.submission(), until)
                self._await(run, row)

    def execute_complete(self, context: Context, event: object) -> None:
        with stage(context) as run:
            if not run.is_deployed():
                self._await(run, run.submission())

    def _create(self, run: Run, row: SubmissionRow, until: float | None) -> None:
        run.workloads.remove_and_wait(earlier_only=True)
        services.start(run.ledger, run.ticket)
        if not (hosting := run.workloads.hosting()):
            run.check_not_cancelled()
            raise SlipwayError(Code.INTERNAL_ERROR, f"{row.id} was detached as it attached.", "Retry.")
        with waiting_for_quota(run, Resource.INFERENCE_SERVICE, service_manifest(hosting, "", run.settings), until):
            run.workloads.reconcile()

    def _await(self, run: Run, row: SubmissionRow) -> None:
        name, state = row.service_name, await_service(run, row, resume="execute_complete")
        copy_predictor_log(run, row)
        if state.error:
            run.check_not_cancelled()
            _mark_if_damaged(run, error := explain_failure(run, row, state.error))
            if error.retryable:
                services.stop(run.ledger, run.ticket)
                run.workloads.remove_and_wait(role="predictor")
            raise error
        run.workloads.reconcile()
        if not (url := run.submission().service.url):
            raise SlipwayError(Code.INTERNAL_ERROR, f"The service {name} was lost as it became ready.", "Retry.")
        try:
            if row.shared_service:
                attach(url, headers_for(run.ledger, row), run.settings)
        except SlipwayError as error:
            _mark_if_damaged(run, error)
            raise
        self.log.info("%s is ready at %s", name, url)


def _mark_if_damaged(run: Run, error: SlipwayError) -> None:
    for build in build_queries.builds_of(run.ledger, run.ticket).values():
        if error.field == f"{build.kind}_build":  # The predictor's checksums have found it so.
            builds.mark_damaged(run.ledger, build)
