"""The KubernetesPodOperators that run a pod for each build: one inspects it with no weights, and one makes it."""

from datetime import UTC, datetime
from typing import Any, ClassVar, NoReturn

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
from airflow.sdk import Context

from slipway.cluster.api import ClusterError, Object, Resource
from slipway.cluster.labels import attempt_of, belongs_to
from slipway.cluster.objects.arguments import submission_checks
from slipway.cluster.objects.manifests import (
    QUANTIZER_CONTAINER,
    inspector_pod,
    inspector_pod_name,
    quantizer_pod,
    quantizer_pod_name,
    with_own_token,
)
from slipway.cluster.state.status import Phase, State, is_retrying_pull, judge_quantizer
from slipway.core.errors import Code, Owner, SlipwayError
from slipway.evaluation.gate.quality import check_accuracy
from slipway.ledger.runs import run_log
from slipway.ledger.serving import services
from slipway.ledger.serving.serving_queries import has_deployed_neighbours
from slipway.ledger.submissions import builds, submission_queries
from slipway.ledger.tables import BuildRow, BuildState
from slipway.planning.blame import blame_build
from slipway.planning.plan import BuildPlan, CacheNeed
from slipway.provider.links import ReportLink
from slipway.provider.operators.pod_log import POD_LOG_LINES, copy_pod_log
from slipway.provider.platform.readiness import blame_pod_token
from slipway.provider.run import Run, stage
from slipway.provider.triggers import BuildTrigger, PullTrigger
from slipway.provider.waits import waiting_for_quota, watch_briefly
from slipway.storage.builds import read_manifest
from slipway.submission.model import Kind


class BuildPodOperator(KubernetesPodOperator):
    """Does nothing if the build is complete. Otherwise it calls `advance`, again after each deferral."""

    operator_extra_links = (ReportLink(),)
    role: ClassVar[str]

    def __init__(self, *, kind: Kind, **kwargs: Any) -> None:
        # The pod is named after its build, so a retry finds it by name.
        kwargs |= {"durable": False, "random_name_suffix": False}
        kwargs |= {"deferrable": True, "logging_interval": 10}
        super().__init__(**kwargs)
        self.kind = kind
        self._quota_until: float | None = None
        # Not an argument, since the provider in Airflow 3.3's image has no such option and always reads events.
        self.log_events_on_startup = False

    def execute(self, context: Context, event: object = None, until: float | None = None) -> None:
        self._quota_until = until
        with stage(context) as run:
            self._resume(run, had_pod=False)

    def trigger_reentry(self, context: Context, event: dict[str, Any]) -> None:
        with stage(context) as run:
            self._resume(run, had_pod=True)

    def advance(self, run: Run, build: BuildRow, *, had_pod: bool) -> None:
        raise NotImplementedError

    def has_more_to_do(self, run: Run) -> bool:
        """Whether even a complete build needs a pod."""
        return False

    def planned(self, run: Run) -> BuildPlan:
        return run.plan().build(self.kind)

    def launch(self, run: Run, template: Object) -> Object | None:
        """None if a pod of that name exists."""
        self.pod_template_dict = with_own_token(template, run.plan(), run.submission().submitted_by)
        self.termination_message_policy = "FallbackToLogsOnError"
        # The parent adds Airflow's labels and applies the deployment's `pod_mutation_hook`.
        manifest = self.client.api_client.sanitize_for_serialization(self.build_pod_request_obj(run.context))
        try:
            with (
                run.undo_if_taken_over(lambda: run.cluster.delete(Resource.POD, pod)),
                waiting_for_quota(run, Resource.POD, manifest, self._quota_until),
            ):
                pod: Object = run.cluster.create(Resource.POD, manifest)
        except ClusterError as error:
            if error.status == 409:
                return None
            raise
        return pod

    def await_end(self, run: Run, pod: Object) -> State:
        """Defers unless the pod ends within seconds. Then it copies the pod's log to the task's."""
        name = pod["metadata"]["name"]

        def look() -> State:
            current = run.cluster.get(Resource.POD, name)
            if current is None or current["metadata"]["uid"] != pod["metadata"]["uid"]:
                self.report_vanished(run)
            return judge_quantizer(current, datetime.now(UTC), run.settings)

        self.pod = PodGenerator.deserialize_model_dict(pod)
        state = watch_briefly(look, run.settings)
        run.workloads.record_usage()
        if not state.known and is_retrying_pull(run.cluster.get(Resource.POD, name) or pod):
            self.defer(trigger=PullTrigger(run.ticket.model_dump(), name=name), method_name="trigger_reentry")
        if not state.known:
            self.invoke_defer_method()
        copy_pod_log(run.cluster.log(name, QUANTIZER_CONTAINER, lines=POD_LOG_LINES))
        return state

    def blamed(self, run: Run, error: SlipwayError) -> SlipwayError:
        row = submission_queries.held_submission(run.ledger, run.ticket)
        error = blame_pod_token(error, run, self.planned(run), row.submitted_by if row else None)
        return blame_build(error, self.kind, row.asked) if row else error

    def report_vanished(self, run: Run) -> NoReturn:
        run.check_not_cancelled()
        raise SlipwayError(
            Code.INTERNAL_ERROR, f"The {self.role}'s pod was deleted.", "Retry. No finished work is lost."
        )

    def _resume(self, run: Run, *, had_pod: bool) -> None:
        build = submission_queries.builds_of(run.ledger, run.ticket).get(self.kind)
        if build is None:
            run.check_not_cancelled()  # The likely reason why its builds were released.
            raise SlipwayError(Code.INTERNAL_ERROR, "The build is not claimed.", "Clear preflight.", permanent=True)
        if build.state is BuildState.COMPLETE and not had_pod and not self.has_more_to_do(run):
            self.log.info("The build is complete at %s, so no pod is needed", build.uri)
            return
        if build.state is BuildState.DAMAGED:
            message = f"Another run has found the build at {build.uri} damaged."
            raise SlipwayError(Code.STORAGE_UNAVAILABLE, message, "Retry, which makes it again.", permanent=True)
        settings = run.settings
        self.kubernetes_conn_id = settings.kubernetes_conn_id
        self.poll_interval = settings.poll_s
        self.startup_check_interval_seconds = max(1, round(settings.poll_s))
        self.schedule_timeout_seconds = settings.schedule_timeout_s
        self.startup_timeout_seconds = settings.pull_timeout_s
        self.advance(run, build, had_pod=had_pod)


class InspectOperator(BuildPodOperator):
    """Loads the build as planned on torch's meta device, and tries its tokenizer. It reads no weights.

    vLLM plans the cache there, and the service is then sized by that.

    A complete build is inspected again only for a submission that has never been deployed, to try its native
    template, or to ask vLLM about its window and GPUs. A shared service that is running tries those itself.
    """

    role = "inspector"

    def has_more_to_do(self, run: Run) -> bool:
        is_new = (row := run.submission()).deployed_at is None and not has_deployed_neighbours(run.ledger, row)
        return is_new and bool(submission_checks(run.plan(), self.kind, run.settings))

    def advance(self, run: Run, build: BuildRow, *, had_pod: bool) -> None:
        pod = run.cluster.get(Resource.POD, name := inspector_pod_name(build.id, run.ticket))
        if pod is None and not had_pod:
            pod = self.launch(run, inspector_pod(name, run.plan(), self.kind, run.ticket, run.settings))
        if pod is None:
            self.report_vanished(run)
        error = self.await_end(run, pod).error
        needs = () if error else CacheNeed.all_in(run.cluster.log(name, QUANTIZER_CONTAINER, lines=POD_LOG_LINES))
        run.cluster.delete(Resource.POD, pod)
        if error:
            raise self.blamed(run, error)
        if needs and self.kind == "model":
            services.resize(run.ledger, run.ticket, needs, run.settings)


class QuantizeOperator(BuildPodOperator):
    """Streams one repo from the Hub, through the quantizer, to S3.

    A complete build starts no pod. If another run's pod is making it, this waits, and takes over if that pod goes.
    """

    role = "quantizer"

    def _resume(self, run: Run, *, had_pod: bool) -> None:
        super()._resume(run, had_pod=had_pod)
        # Also for a build that is reused. One that has served before must stay possible to roll back to.
        if self.kind == "model" and (row := run.submission()).deployed_at is None:
            manifest = submission_queries.builds_of(run.ledger, run.ticket)["model"].manifest
            assert manifest
            check_accuracy(manifest, row.asked)

    def advance(self, run: Run, build: BuildRow, *, had_pod: bool) -> None:
        pod = run.cluster.get(Resource.POD, name := quantizer_pod_name(build.id))
        if pod and belongs_to(pod, run.ticket, run.settings):
            if attempt_of(pod) == run.ticket.attempt:
                self._follow(run, build, pod)
                return
            run.workloads.remove_and_wait(earlier_only=True)
            pod = None
        if self._complete(run, build):
            return
        if had_pod:
            self.report_vanished(run)
        if pod is None and builds.take_lease(run.ledger, run.ticket, self.kind):
            template = quantizer_pod(name, self.planned(run), build.uri, run.ticket, run.settings)
            if pod := self.launch(run, template):
                self._follow(run, build, pod)
                return
        self.log.info("Another run is making this build; waiting for it")
        self.defer(trigger=BuildTrigger(run.ticket.model_dump(), kind=self.kind), method_name="execute")

    def _follow(self, run: Run, build: BuildRow, pod: Object) -> None:
        state = self.await_end(run, pod)
        if state.phase is Phase.DONE and self._complete(run, build):
            run.cluster.delete(Resource.POD, pod)
            return
        no_manifest = SlipwayError(Code.STORAGE_UNAVAILABLE, f"The pod left no manifest in {build.uri}.", "Retry.")
        error = self.blamed(run, state.error or no_manifest)
        if error.code.owner is Owner.SUBMITTER:
            # The submission is doomed, so its other pod must not go on using a GPU. The cause is recorded first.
            run_log.record_failure(run.ledger, run.ticket, error.at(self.task_id))
            run.workloads.remove(role=self.role)
        run.cluster.delete(Resource.POD, pod)
        raise error

    def _complete(self, run: Run, build: BuildRow) -> bool:
        if manifest := read_manifest(store := run.store(build.uri)):
            etags = {name: etag for name, etag in store.etags().items() if name in manifest.object_names}
            builds.complete_build(run.ledger, run.ticket, self.kind, manifest, etags)
        return manifest is not None
