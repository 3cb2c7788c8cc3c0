"""The operators that create a service, check it and delete it."""

import time

from airflow.sdk import BaseOperator, Context

from slipway.cluster.api import Resource
from slipway.cluster.labels import belongs_to
from slipway.cluster.manifests import inference_service
from slipway.cluster.sizing import size_service
from slipway.cluster.status import Phase, State, service_url
from slipway.cluster.workloads import REMOVAL_TIMEOUT_S
from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import Finding
from slipway.core.stored import SPEC_NAME
from slipway.ledger import builds, cleanup, progress
from slipway.ledger.tables import SubmissionRow
from slipway.provider.links import ReportLink
from slipway.provider.operators.pod_log import POD_LOG_LINES, copy_pod_log
from slipway.provider.operators.polling import watch_briefly
from slipway.provider.operators.quota import create_within_quota
from slipway.provider.operators.scale import await_replicas
from slipway.provider.replicas import apply_replicas
from slipway.provider.run import Run, stage
from slipway.provider.triggers import RemovalTrigger, ServiceTrigger
from slipway.storage.keys import spec_uri
from slipway.stress.gate import check_service


class DeployOperator(BaseOperator):
    """Creates the InferenceService, and waits until it is ready or it is known why it will not be."""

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
        assert row.plan
        run.workloads.remove_and_wait(earlier_only=True)
        if found := run.cluster.get(Resource.SERVICE, row.service_name):
            if belongs_to(found, run.ticket, run.settings):
                return
            message = f"The namespace has an InferenceService {row.service_name} that is not this submission's."
            raise SlipwayError(
                Code.CLUSTER_NOT_READY, message, "Remove it, or submit under another id.", permanent=True
            )
        spec = spec_uri(run.settings.model_bucket, run.settings.installation, row.id, row.attempt) + SPEC_NAME
        manifest = inference_service(row.service_name, row.plan, spec, run.ticket, run.settings)
        self.log.info("Creating the InferenceService %s", row.service_name)
        with run.undo_if_taken_over(run.workloads.remove):
            create_within_quota(run, Resource.SERVICE, manifest, until)

    def _await(self, run: Run, row: SubmissionRow) -> None:
        assert row.plan
        name, running_s = row.service_name, size_service(row.plan, run.settings).running_s
        state = watch_briefly(lambda: run.workloads.service_state(name, running_s), run.settings)
        run.workloads.record_usage()
        if not state.known:
            trigger = ServiceTrigger(run.ticket.model_dump(), name=name, running_s=running_s)
            self.defer(trigger=trigger, method_name="execute_complete")
        copy_pod_log(run.workloads.predictor_log(name, POD_LOG_LINES))
        if state.error:
            run.check_not_cancelled()
            error = run.workloads.crash(name) or state.error
            for build in builds.builds_of(run.ledger, run.ticket).values():
                if error.field == f"{build.kind}_build":  # The predictor's checksums have found it damaged.
                    builds.mark_damaged(run.ledger, build)
            if error.retryable:
                run.workloads.remove_and_wait(role="predictor")  # A retry must not find this one's failure.
            raise error
        url = service_url(run.cluster.get(Resource.SERVICE, name) or {}, run.settings)
        if url is None:
            raise SlipwayError(Code.INTERNAL_ERROR, f"The service {name} was deleted as it became ready.", "Retry.")
        progress.record_service(run.ledger, run.ticket, url)
        self.log.info("%s is ready at %s", name, url)


class StressCheckOperator(BaseOperator):
    """Checks that the service computes the model that was built, is fast enough and talks sense.

    Then it finds what one replica can carry, and starts the others.
    """

    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context) -> None:
        with stage(context) as run:
            if run.is_deployed():
                return
            row = run.submission()
            if not row.service_url:
                raise SlipwayError(Code.INTERNAL_ERROR, "There is no service yet.", "Clear deploy.", permanent=True)
            build = builds.builds_of(run.ledger, run.ticket)["model"].manifest
            try:
                stress, fault = check_service(
                    row.service_url, row.service_name, row.asked, row.served, run.settings, build
                )
                progress.record_stress(run.ledger, run.ticket, stress)
            except SlipwayError as error:
                fault = error
            # A service that stopped answering may have crashed, which is the better explanation.
            if fault := run.workloads.crash(row.service_name) or fault:
                run.check_not_cancelled()
                copy_pod_log(run.workloads.predictor_log(row.service_name, POD_LOG_LINES))
                raise fault
            if row.replicas and row.replicas.max > 1:
                apply_replicas(run, row)
                self._await_replicas(run, None)

    def execute_complete(self, context: Context, event: object, until: float) -> None:
        with stage(context) as run:
            run.check_not_cancelled()
            self._await_replicas(run, until)

    def _await_replicas(self, run: Run, until: float | None) -> None:
        """Before it is published, so that an endpoint's callers do not all land on the first."""
        if late := await_replicas(run, until):
            progress.record_warning(
                run.ledger, run.ticket, Finding(code="replicas_not_ready", field=None, message=late)
            )


class DeleteServiceOperator(BaseOperator):
    """Deletes the service and pods of a submission that is being cleaned up, and waits until they are gone."""

    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context, event: object = None, since: float | None = None) -> None:
        with stage(context) as run:
            if not cleanup.needs_cleanup(run.ledger, run.ticket):
                self.log.info("This run owns nothing that is to be removed")
                return
            since = since or time.time()
            state = watch_briefly(lambda: State(Phase.DONE if run.workloads.remove() else Phase.STARTING), run.settings)
            if state.known:
                return
            if time.time() > since + REMOVAL_TIMEOUT_S:
                raise run.workloads.stuck()
            trigger = RemovalTrigger(run.ticket.model_dump(), since=since)
            self.defer(trigger=trigger, method_name="execute", kwargs={"since": since})
