"""The task that promotes a submission to an endpoint, rolls the endpoint back, or deletes it."""

from airflow.sdk import BaseOperator, Context
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import TriggerDagRun

from slipway.cluster.checks import check_rights
from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.ledger import reports
from slipway.ledger.serving import endpoints, serving_queries
from slipway.ledger.submissions import submission_queries
from slipway.ledger.tables import SubmissionRow
from slipway.provider.links import ReportLink
from slipway.provider.run import Run, stage
from slipway.provider.triggers import RedeployTrigger
from slipway.provider.waiting.polling import happens_soon
from slipway.serving.endpoints import EndpointAction, EndpointRequest


class UpdateEndpointOperator(BaseOperator):
    """Changes the ledger, and then the endpoint's Service. A rollback first redeploys its submission if it must."""

    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context) -> None:
        with stage(context) as run:
            request = EndpointRequest.read(run.conf)
            asked = request.action, request.endpoint, request.submission_id
            run.ticket = endpoints.choose_target(run.ledger, run.ticket, *asked, run.settings)
            check_rights(run.cluster)
            row = _target(run)
            if request.action is EndpointAction.ROLLBACK and not row.should_serve:
                run_id = self._redeploy(run, row)
                trigger = RedeployTrigger(run.ticket.model_dump(), run_id=run_id)
                self.defer(trigger=trigger, method_name="execute_complete", kwargs={"run_id": run_id})
            self._move(run, request)

    def execute_complete(self, context: Context, event: object, run_id: str) -> None:
        with stage(context) as run:
            redeploy = reports.run_report(run.ledger, run_id)
            if not (row := _target(run)).should_serve:
                failure = row.failure or (redeploy and redeploy.failure)
                if not failure:
                    raise SlipwayError(Code.INTERNAL_ERROR, f"{row.id} is {row.status}, not deployed.", "Retry.")
                message = f"The endpoint is unchanged, since {row.id} could not be redeployed. {failure.message}"
                raise SlipwayError(failure.code, message, failure.remedy, permanent=True)
            self._move(run, EndpointRequest.read(run.conf))

    def _redeploy(self, run: Run, row: SubmissionRow) -> str:
        """Airflow gives the new run this one's user. With this one's time, a later teardown still overtakes it.

        `TriggerDagRunOperator` would read the conf, which holds a submitter's templates, as Jinja.
        """
        run_id = f"redeploy__{row.id}__{run.ticket.run}-{run.ti.try_number}"
        self.log.info("%s is %s, so the run %s redeploys it first", row.id, row.status, run_id)
        conf, requested_at = row.content.model_dump(mode="json"), run.context["dag_run"].run_after
        task_runner.SUPERVISOR_COMMS.send(
            TriggerDagRun(dag_id=DEPLOY_DAG, run_id=run_id, conf=conf, run_after=requested_at)
        )
        return run_id

    def _move(self, run: Run, request: EndpointRequest) -> None:
        endpoints.carry_out(run.ledger, run.ticket, request.action, request.endpoint, run.settings)
        route_callers(run)


def route_callers(run: Run) -> None:
    """Moves the endpoints of the run's submission. A sweep records an address that a load balancer is slow to give."""

    def have_addresses() -> bool:
        run.workloads.reconcile()
        with run.ledger.reading() as db:
            return all(each.url for each in serving_queries.pointing_to(db, str(run.ticket.submission_id)))

    happens_soon(have_addresses, run.settings)


def _target(run: Run) -> SubmissionRow:
    row = submission_queries.submission_row(run.ledger, str(run.ticket.submission_id))
    assert row
    return row
