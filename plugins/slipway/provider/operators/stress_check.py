"""The task that holds a service to the gate."""

from airflow.sdk import BaseOperator, Context

from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import Finding
from slipway.evaluation.gate.check import check_service
from slipway.ledger.serving.serving_queries import token_of
from slipway.ledger.submissions import build_queries, progress
from slipway.ledger.tables import SubmissionRow
from slipway.provider.links import ReportLink
from slipway.provider.operators.pod_log import POD_LOG_LINES, copy_pod_log
from slipway.provider.operators.scale import await_replicas
from slipway.provider.run import Run, stage
from slipway.provider.waiting.service import await_service
from slipway.serving.access import TOKEN


class StressCheckOperator(BaseOperator):
    """Checks that the service computes the model that was built, is fast enough and talks sense.

    Then it finds what one replica can carry, and starts the others.
    """

    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context, event: object = None) -> None:
        with stage(context) as run:
            if run.is_deployed():
                return
            row = run.submission()
            if not row.service.url:
                raise SlipwayError(Code.INTERNAL_ERROR, "There is no service yet.", "Clear deploy.", permanent=True)
            self._await_pod(run, row)
            build = build_queries.builds_of(run.ledger, run.ticket)["model"].manifest
            headers = {TOKEN: token_of(run.ledger, row.service_name)}
            try:
                stress, fault = check_service(
                    row.service.url, row.service_name, row.asked, row.served, run.settings, build, headers
                )
                progress.record_stress(run.ledger, run.ticket, stress)
            except SlipwayError as error:
                fault = error
            # A service that stopped answering may have crashed, which is the better explanation.
            if fault := run.workloads.crash(row.service_name) or fault:
                run.check_not_cancelled()
                copy_pod_log(run.workloads.predictor_log(row.service_name, POD_LOG_LINES))
                raise fault
            if row.service.replicas and row.service.replicas.max > 1:
                self._await_replicas(run, None)

    def execute_complete(self, context: Context, event: object, until: float) -> None:
        with stage(context) as run:
            run.check_not_cancelled()
            self._await_replicas(run, until)

    def _await_pod(self, run: Run, row: SubmissionRow) -> None:
        """The pod that `deploy` saw may have been evicted since, and its replacement takes as long to start."""
        if error := await_service(run, row, resume="execute").error:
            run.check_not_cancelled()
            raise run.workloads.crash(row.service_name) or error

    def _await_replicas(self, run: Run, until: float | None) -> None:
        """Before it is published, so that an endpoint's callers do not all land on the first."""
        if late := await_replicas(run, until):
            progress.record_warning(
                run.ledger, run.ticket, Finding(code="replicas_not_ready", field=None, message=late)
            )
