"""Finds what dead runs left behind, and removes it."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from airflow.providers.common.compat.sdk import Stats

from slipway.cluster.api import Resource
from slipway.cluster.labels import selector
from slipway.cluster.reconcile import Reconciler
from slipway.cluster.state.lifetimes import lifetimes
from slipway.core.errors import Code, SlipwayError
from slipway.ledger import sweep_queries
from slipway.ledger.runs import run_queries
from slipway.ledger.serving import canaries, canary_queries, endpoint_queries
from slipway.ledger.submissions.transitions import Actor
from slipway.ledger.tables import Closing, RunRow, SubmissionRow
from slipway.provider.chores import despite_failures
from slipway.provider.notifying.webhook import deliver_waiting
from slipway.provider.run import Run
from slipway.provider.steps.stored_builds import delete_build
from slipway.provider.steps.teardown import end_unasked
from slipway.provider.sweeper.health import report_health
from slipway.provider.sweeper.rules import Inventory, SweepPlan, decide
from slipway.provider.waiting.polling import happens_soon
from slipway.serving.canary import CanaryState, Step
from slipway.storage.keys import builds_uri
from slipway.submission.status import Status

log = logging.getLogger(__name__)


def sweep(run: Run) -> list[str]:
    """Lists what exists, then reads the ledger and Airflow, and only then acts. Returns what it did, or would do."""
    dry_run = run.context["params"]["dry_run"]
    if not dry_run:  # First, since webhooks need neither the cluster nor S3.
        deliver_waiting(run.ledger, run.settings)
        Stats.gauge("slipway.webhooks.waiting", run_queries.count_waiting(run.ledger))
    seen = _list_resources(run)
    snapshot = sweep_queries.take_snapshot(run.ledger, seen.build_uris)
    live_runs = {
        holder.id
        for row, holder in snapshot.open
        if (row.closing or row.status is Status.PENDING) and _is_live(run, holder)
    }
    abandoned = [canary for canary, holder in canary_queries.running(run.ledger) if not _is_live(run, holder)]
    plan = decide(seen, snapshot, live_runs, run.settings)
    reconciler = Reconciler(run.cluster, run.ledger, run.settings, None)
    chores = [change.description for change in reconciler.changes()] + plan.describe()
    chores += [f"undo the canary on {canary.name}" for canary in abandoned]
    for line in chores:
        log.info("%s: %s", "Would" if dry_run else "To do", line)
    if not dry_run:
        for canary in abandoned:
            canaries.take_step(run.ledger, canary, Step(state=CanaryState.CANCELLED, reason="Its run died."))
        _carry_out(run, plan, reconciler)
        Stats.gauge("slipway.sweep.last_success", time.time())
    return chores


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
    return Inventory(at, pods, {uri for store in stores for uri in store.folders()}, uploads)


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
    ]
    despite_failures(steps)


def _end(run: Run, row: SubmissionRow, how: Closing, reason: str) -> None:
    cause = SlipwayError(Code.CANCELLED, f"The sweeper ended it: {reason}.", "Retry or redeploy it if it is wanted.")
    end_unasked(run, row, how, cause, Actor.SWEEPER)
