"""The task that changes an endpoint, and sees a canary through."""

from airflow.sdk import BaseOperator, Context

from slipway.cluster.checks import check_rights
from slipway.core.dags import DEPLOY_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.ledger import reports
from slipway.ledger.arenas import verdicts
from slipway.ledger.serving import canaries, canary_queries, endpoint_queries, endpoints
from slipway.ledger.submissions import submission_queries
from slipway.ledger.tables import SubmissionRow
from slipway.provider.links import ReportLink
from slipway.provider.notifications import deliver_waiting
from slipway.provider.operators.evaluate import pass_suites
from slipway.provider.run import Run, stage, trigger
from slipway.provider.texts import delete_expired_texts
from slipway.provider.triggers import CanaryTrigger, RedeployTrigger
from slipway.provider.waits import happens_soon
from slipway.serving.canary import CanaryState
from slipway.serving.endpoints import EndpointAction, EndpointRequest


class UpdateEndpointOperator(BaseOperator):
    """Changes the ledger, and then the endpoint's Service.

    Whoever gains traffic first passes the endpoint's suites. A rollback first redeploys its submission if it must.
    """

    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context, event: object = None) -> None:
        with stage(context) as run:
            request = EndpointRequest.read(run.conf)
            verdicts.act_for_owner(run.ledger, run.ticket.run, request)
            run.ticket = endpoints.choose_target(run.ledger, run.ticket, request, run.settings)
            check_rights(run.cluster)
            row = _target(run)
            if request.action is EndpointAction.ROLLBACK and not row.should_serve:
                run_id = self._redeploy(run, row)
                redeployed = RedeployTrigger(run.ticket.model_dump(), run_id=run_id)
                self.defer(trigger=redeployed, method_name="execute_complete", kwargs={"run_id": run_id})
            pass_suites(run, endpoints.evals_needed(run.ledger, run.ticket, request, run.settings))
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

    def watch_canary(self, context: Context, event: object) -> None:
        with stage(context) as run:
            self._watch_canary(run)

    def _redeploy(self, run: Run, row: SubmissionRow) -> str:
        run_id = f"redeploy__{row.id}__{run.ticket.run}-{run.ti.try_number}"
        self.log.info("%s is %s, so the run %s redeploys it first", row.id, row.status, run_id)
        trigger(run, DEPLOY_DAG, run_id, row.content.model_dump(mode="json"))
        return run_id

    def _move(self, run: Run, request: EndpointRequest) -> None:
        endpoints.carry_out(run.ledger, run.ticket, request, run.settings)
        route_callers(run)
        if request.action is EndpointAction.DELETE:
            delete_expired_texts(run)
        self._watch_canary(run)

    def _watch_canary(self, run: Run) -> None:
        """If the run has one."""
        canary, step = canary_queries.look(run.ledger, run.ticket.run, run.settings)
        if canary and step:
            self.log.info("The canary is %s. %s", step.state, step.reason or f"It now gets {step.weight}%.")
            canaries.take_step(run.ledger, canary, step, run.settings)
            canary, _ = canary_queries.look(run.ledger, run.ticket.run, run.settings)
        if canary and canary.state is CanaryState.RUNNING:
            self.defer(trigger=CanaryTrigger(run.ticket.model_dump()), method_name="watch_canary")
        if canary and (failure := canaries.failure_of(canary)):
            deliver_waiting(run.ledger, run.settings, about=reports.submission_report(run.ledger, canary.candidate))
            raise failure


def route_callers(run: Run) -> None:
    """Gives the submission's endpoints their Services. A sweep records an address that is slow to come."""

    def have_addresses() -> bool:
        run.workloads.reconcile()
        with run.ledger.reading() as db:
            return all(each.url for each in endpoint_queries.pointing_to(db, str(run.ticket.submission_id)))

    happens_soon(have_addresses, run.settings)


def _target(run: Run) -> SubmissionRow:
    row = submission_queries.submission_row(run.ledger, str(run.ticket.submission_id))
    assert row
    return row
