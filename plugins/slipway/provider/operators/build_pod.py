"""What the tasks that run one pod for a build share: making the pod, waiting for it, and blaming its failure."""

from datetime import UTC, datetime
from typing import Any, ClassVar, NoReturn

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
from airflow.sdk import Context

from slipway.cluster.api import ClusterError, Object, Resource
from slipway.cluster.objects.manifests import QUANTIZER_CONTAINER, with_own_token
from slipway.cluster.state.status import State, is_retrying_pull, judge_quantizer
from slipway.core.errors import Code, SlipwayError
from slipway.ledger.submissions import build_queries, submission_queries
from slipway.ledger.tables import BuildRow, BuildState
from slipway.planning.blame import blame_build
from slipway.planning.plan import BuildPlan
from slipway.provider.links import ReportLink
from slipway.provider.operators.pod_log import POD_LOG_LINES, copy_pod_log
from slipway.provider.platform.blame import blame_pod_token
from slipway.provider.run import Run, stage
from slipway.provider.triggers import PullTrigger
from slipway.provider.waiting.polling import watch_briefly
from slipway.provider.waiting.quota import waiting_for_quota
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
        build = build_queries.builds_of(run.ledger, run.ticket).get(self.kind)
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
