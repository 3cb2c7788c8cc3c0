"""One sweep: it ends what dead runs left, deletes what nothing claims, and alerts on services that are not ready."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from airflow.providers.common.compat.sdk import Stats

from slipway.cluster.api import Resource
from slipway.cluster.labels import SUBMISSION, label, selector
from slipway.cluster.reconcile import Reconciler
from slipway.cluster.state.pods import lifetimes
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import list_first
from slipway.ledger import sweep_queries
from slipway.ledger.accounts import billing
from slipway.ledger.runs import run_queries
from slipway.ledger.serving import canaries, canary_queries, endpoint_queries, requests, sightings
from slipway.ledger.serving.routing_queries import publish_config
from slipway.ledger.serving.serving_queries import read_wanted
from slipway.ledger.submissions import submission_queries
from slipway.ledger.submissions.transitions import Actor
from slipway.ledger.tables import Closing, RunRow, SubmissionRow
from slipway.provider.chores import despite_failures
from slipway.provider.evals import delete_expired_suites
from slipway.provider.notifications import alert, deliver_waiting
from slipway.provider.pushes import delete_unneeded_pushes
from slipway.provider.run import Run
from slipway.provider.steps.stored_builds import delete_build
from slipway.provider.steps.teardown import end_unasked
from slipway.provider.sweeper.rules import Inventory, SweepPlan, decide, newer_than_the_ledger
from slipway.provider.texts import delete_expired_texts
from slipway.provider.waits import happens_soon
from slipway.serving.canary import CanaryState, CanaryStep
from slipway.storage.keys import builds_uri
from slipway.submission.status import Status

log = logging.getLogger(__name__)


def report_health(run: Run) -> None:
    """As the reconciler last recorded it."""
    deployed = [row for each in read_wanted(run.ledger, None).services for row in each.members if row.should_serve]
    down = {
        row: f"{row.id} is deployed, but not ready: {row.service.health.reason}"
        for row in deployed
        if row.service.health and not row.is_serving
    }
    Stats.gauge("slipway.services.ready", len(deployed) - len(down))
    Stats.gauge("slipway.services.not_ready", len(down))
    endpoints = endpoint_queries.list_endpoints(run.ledger)
    Stats.gauge("slipway.endpoints.not_serving", sum(not endpoint.serving for endpoint in endpoints))
    for line in down.values():
        log.warning("%s", line)
    if not (new := {row: line for row, line in down.items() if not row.service.health_alerted}):
        return
    try:
        alert(run.context, "\n".join(new.values()))  # One for all, since a lost node takes many services with it.
    except Exception:
        log.exception("Could not alert on-call. The next sweep will try again.")
    else:
        sightings.record_alerted(run.ledger, {row.service_name for row in new})


def sweep(run: Run) -> list[str]:
    """Lists what exists, then reads the ledger and Airflow, and only then acts. Returns what it did, or would do."""
    dry_run = run.context["params"]["dry_run"]
    if not dry_run:  # First, since webhooks need neither the cluster nor S3.
        publish_config(run.ledger, run.settings)
        deliver_waiting(run.ledger, run.settings)
        Stats.gauge("slipway.webhooks.waiting", run_queries.count_waiting(run.ledger))
    seen = _list_resources(run)
    snapshot = sweep_queries.take_snapshot(run.ledger, seen.build_uris)
    live_runs = {
        holder.id
        for row, holder in snapshot.open
        if (row.closing or row.status is Status.PENDING) and _is_live(run, holder)
    }
    if not run.context["params"]["trust_ledger"]:
        _require_current_ledger(run, seen, [each for each in snapshot.open if each[1].id not in live_runs])
    abandoned = [canary for canary, holder in canary_queries.running(run.ledger) if not _is_live(run, holder)]
    plan = decide(seen, snapshot, live_runs, run.settings)
    reconciler = Reconciler(run.cluster, run.ledger, run.settings, None)
    chores = [change.description for change in reconciler.changes()] + plan.describe()
    chores += [f"undo the canary on {canary.name}" for canary in abandoned]
    for line in chores:
        log.info("%s: %s", "Would" if dry_run else "To do", line)
    if not dry_run:
        for canary in abandoned:
            canaries.take_step(
                run.ledger, canary, CanaryStep(state=CanaryState.CANCELLED, reason="Its run died."), run.settings
            )
        _carry_out(run, plan, reconciler)
        Stats.gauge("slipway.sweep.last_success", time.time())
    return chores


def _require_current_ledger(run: Run, seen: Inventory, not_running: list[tuple[SubmissionRow, RunRow]]) -> None:
    """After a backup is restored, all that was deployed since would look like an orphan."""
    labels = {label(service, SUBMISSION) or "" for service in seen.services}
    newer = newer_than_the_ledger(seen, sweep_queries.latest_attempts(run.ledger, labels))
    newer += [row.id for row, holder in not_running if row.status is Status.PENDING and _was_deployed(run, row, holder)]
    if newer:
        message = (
            f"The ledger is older than the cluster, which has deployed {list_first(newer, 20)} since. "
            "It may have been restored from a backup, so the sweep has changed nothing."
        )
        remedy = "Restore a newer backup. Or, to delete what the ledger lacks, trigger one sweep with trust_ledger."
        raise SlipwayError(Code.INTERNAL_ERROR, message, remedy, permanent=True)


def _was_deployed(sweep: Run, row: SubmissionRow, holder: RunRow) -> bool:
    """Airflow has its run's report, which says so."""
    report = sweep.ti.xcom_pull("verdict", dag_id=holder.dag_id, run_id=holder.run_id)
    if not (report and report["status"] == Status.DEPLOYED and report["submission_id"] == row.id):
        return False
    since = submission_queries.submission_row(sweep.ledger, row.id)  # The run may have ended during this sweep.
    return since is not None and (since.status, since.attempt) == (Status.PENDING, row.attempt)


def _is_live(sweep: Run, other: RunRow) -> bool:
    return bool(
        (other.dag_id, other.run_id) != (sweep.ti.dag_id, sweep.ti.run_id)  # An earlier try of this sweep is dead.
        and sweep.ti.get_dr_count(other.dag_id, run_ids=[other.run_id], states=["queued", "running"])
        and not sweep_queries.is_superseded(sweep.ledger, other)
    )


def _list_resources(run: Run) -> Inventory:
    at, pods = datetime.now(UTC), run.cluster.find(Resource.POD, selector(run.settings))
    stores = [run.store(builds_uri(bucket, run.settings.installation)) for bucket in run.buckets]
    uploads = [
        (f"s3://{store.bucket}/{upload['Key'].rpartition('/')[0]}/", upload["Initiated"])
        for store in stores
        for upload in store.unfinished()
    ]
    services = run.cluster.find(Resource.INFERENCE_SERVICE, selector(run.settings))
    return Inventory(at, pods, services, {uri for store in stores for uri in store.folders()}, uploads)


def _carry_out(run: Run, plan: SweepPlan, reconciler: Reconciler) -> None:
    def reconcile() -> bool:
        """True once every endpoint has its address, which a load balancer takes a moment to give."""
        pods = lifetimes(reconciler.reconcile().pods, run.settings)
        Stats.gauge("slipway.gpus.held", sum(pod.gpus for pod in pods if pod.ended_at is None))
        return all(endpoint.url for endpoint in endpoint_queries.list_endpoints(run.ledger))

    steps: list[Callable[[], object]] = [
        partial(happens_soon, reconcile, run.settings),
        partial(report_health, run),
        *(partial(run.cluster.delete, Resource.POD, pod) for pod in plan.orphans),
        *(partial(_end, run, *ending) for ending in plan.to_end),
        *(partial(delete_build, run, uri) for uri in plan.to_empty),
        *(run.store(uri).abort_unfinished for uri in plan.to_abort),
        partial(billing.store_charges, run.ledger, run.settings),
        partial(canaries.store_totals, run.ledger),
        partial(delete_expired_suites, run),
        partial(delete_unneeded_pushes, run),
        partial(delete_expired_texts, run),
        partial(requests.trim, run.ledger, run.settings.max_requests),
    ]
    despite_failures(steps)


def _end(run: Run, row: SubmissionRow, how: Closing, reason: str) -> None:
    cause = SlipwayError(Code.CANCELLED, f"The sweeper ended it: {reason}.", "Retry or redeploy it if it is wanted.")
    end_unasked(run, row, how, cause, Actor.SWEEPER)
