"""The task that has transformers judge a planned build, in a pod with no GPU."""

from slipway.cluster.api import Resource
from slipway.cluster.manifests import inspector_pod, inspector_pod_name
from slipway.ledger.tables import BuildRow
from slipway.provider.operators.build_pod import BuildPodOperator
from slipway.provider.run import Run


class InspectOperator(BuildPodOperator):
    """Loads the build as planned on torch's meta device, and tries its tokenizer. It reads no weights.

    It only adds refusals, so no later task needs anything from it. A complete build is not inspected again.
    """

    role = "inspector"

    def advance(self, run: Run, build: BuildRow, *, had_pod: bool) -> None:
        pod = run.cluster.get(Resource.POD, name := inspector_pod_name(build.id, run.ticket))
        if pod is None and not had_pod:
            pod = self.launch(run, inspector_pod(name, self.planned(run), run.ticket, run.settings))
        if pod is None:
            self.report_vanished(run)
        error = self.await_end(run, pod).error
        run.cluster.delete(Resource.POD, pod)
        if error:
            raise self.blamed(run, build, error)
