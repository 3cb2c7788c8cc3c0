"""The task that has transformers and vLLM judge a planned build, in a pod with no GPU."""

from slipway.cluster.api import Resource
from slipway.cluster.objects.arguments import submission_checks
from slipway.cluster.objects.manifests import inspector_pod, inspector_pod_name
from slipway.ledger.serving.serving_queries import has_deployed_neighbours
from slipway.ledger.tables import BuildRow
from slipway.provider.operators.build_pod import BuildPodOperator
from slipway.provider.run import Run


class InspectOperator(BuildPodOperator):
    """Loads the build as planned on torch's meta device, and tries its tokenizer. It reads no weights.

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
        run.cluster.delete(Resource.POD, pod)
        if error:
            raise self.blamed(run, error)
