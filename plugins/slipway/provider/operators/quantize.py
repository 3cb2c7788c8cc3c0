"""The task that makes one build, in a pod, unless it is made already."""

from slipway.cluster.api import Object, Resource
from slipway.cluster.labels import attempt_of, belongs_to
from slipway.cluster.objects.manifests import quantizer_pod, quantizer_pod_name
from slipway.cluster.state.status import Phase
from slipway.core.errors import Code, Owner, SlipwayError
from slipway.ledger.runs import run_log
from slipway.ledger.submissions import builds
from slipway.ledger.tables import BuildRow
from slipway.provider.operators.build_pod import BuildPodOperator
from slipway.provider.run import Run
from slipway.provider.triggers import BuildTrigger
from slipway.storage.builds import read_manifest


class QuantizeOperator(BuildPodOperator):
    """Streams one repo from the Hub, through the quantizer, to S3.

    A complete build starts no pod. If another run's pod is making it, this waits, and takes over if that pod goes.
    """

    role = "quantizer"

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
