"""The task that has transformers judge a planned build, in a pod with no GPU."""

from slipway.cluster.api import Resource
from slipway.cluster.objects.manifests import inspector_pod, inspector_pod_name
from slipway.ledger.tables import BuildRow
from slipway.planning.template_check import TemplateCheck
from slipway.provider.operators.build_pod import BuildPodOperator
from slipway.provider.run import Run


class InspectOperator(BuildPodOperator):
    """Loads the build as planned on torch's meta device, and tries its tokenizer. It reads no weights.

    A complete build is inspected again only to try a native template for a submission that has never been deployed.
    """

    role = "inspector"

    def has_more_to_do(self, run: Run) -> bool:
        row = run.submission()
        return row.deployed_at is None and TemplateCheck.of(row.served, self.kind) is not None

    def advance(self, run: Run, build: BuildRow, *, had_pod: bool) -> None:
        pod = run.cluster.get(Resource.POD, name := inspector_pod_name(build.id, run.ticket))
        if pod is None and not had_pod:
            template = TemplateCheck.of(run.submission().served, self.kind)
            pod = self.launch(run, inspector_pod(name, self.planned(run), run.ticket, run.settings, template))
        if pod is None:
            self.report_vanished(run)
        error = self.await_end(run, pod).error
        run.cluster.delete(Resource.POD, pod)
        if error:
            raise self.blamed(run, error)
