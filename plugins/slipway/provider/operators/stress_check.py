"""The task that holds a service to the gate."""

from functools import partial

from airflow.sdk import BaseOperator, Context

from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import Finding
from slipway.evaluation.gate.check import Verdict, check_service
from slipway.evaluation.gate.quality import over_base
from slipway.evaluation.gate.sharing import check_amid_neighbours
from slipway.ledger.evals import evaluations
from slipway.ledger.serving.routing_queries import headers_for
from slipway.ledger.serving.serving_queries import has_deployed_neighbours
from slipway.ledger.submissions import progress, submission_queries
from slipway.ledger.tables import SubmissionRow
from slipway.provider.links import ReportLink
from slipway.provider.operators.pod_log import copy_predictor_log
from slipway.provider.operators.service import await_replicas
from slipway.provider.run import Run, skip_tasks, stage
from slipway.provider.waits import await_service, explain_failure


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
            if not (row.attached and row.service.url):
                raise SlipwayError(Code.INTERNAL_ERROR, "There is no service yet.", "Clear deploy.", permanent=True)
            self._await_pod(run, row)
            try:
                stress, fault = self._check(run, row, row.service.url)
                progress.record_stress(run.ledger, run.ticket, stress)
            except SlipwayError as error:
                fault = error
            if fault := explain_failure(run, row, fault) if fault else self._crash(run, row):
                run.check_not_cancelled()
                copy_predictor_log(run, row)
                raise fault
            if not self._has_suites(run, row):
                skip_tasks(["evaluate"])
            if row.replicas and row.replicas.max > 1:
                self._await_replicas(run, None)

    def _check(self, run: Run, row: SubmissionRow, url: str) -> Verdict:
        manifests = {kind: each.manifest for kind, each in submission_queries.builds_of(run.ledger, run.ticket).items()}
        build, headers = over_base(manifests.get("adapter"), manifests["model"]), headers_for(run.ledger, row)
        is_in_use = has_deployed_neighbours(run.ledger, row)
        check = partial(
            check_service,
            url,
            row.service_name,
            row.asked,
            row.served,
            run.settings,
            build,
            headers,
            is_in_use=is_in_use,
        )
        return check_amid_neighbours(check, url, headers, run.settings) if row.shared_service else check()

    def _has_suites(self, run: Run, row: SubmissionRow) -> bool:
        with run.ledger.reading() as db:
            return bool(evaluations.jobs_of_deployment(db, row, run.settings))

    def _crash(self, run: Run, row: SubmissionRow) -> SlipwayError | None:
        """Of a service that has passed all the same. One that is shared may have crashed long ago."""
        return None if has_deployed_neighbours(run.ledger, row) else run.workloads.crash(row.service_name)

    def execute_complete(self, context: Context, event: object, until: float) -> None:
        with stage(context) as run:
            run.check_not_cancelled()
            self._await_replicas(run, until)

    def _await_pod(self, run: Run, row: SubmissionRow) -> None:
        """The pod that `deploy` saw may have been evicted since, and its replacement takes as long to start."""
        if error := await_service(run, row, resume="execute").error:
            run.check_not_cancelled()
            raise explain_failure(run, row, error)

    def _await_replicas(self, run: Run, until: float | None) -> None:
        """Before it is published, so that an endpoint's callers do not all land on the first."""
        if late := await_replicas(run, until):
            progress.record_warning(
                run.ledger, run.ticket, Finding(code="replicas_not_ready", field=None, message=late)
            )
