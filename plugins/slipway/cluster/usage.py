"""Records how long pods held their GPUs."""

import logging
from datetime import datetime, timedelta

from slipway.cluster.api import Cluster, ClusterError, Object, Resource
from slipway.cluster.state.pods import lifetimes
from slipway.ledger.accounts import billing
from slipway.ledger.database import Ledger
from slipway.pod_main import LEAST_DRAIN_S
from slipway.settings import Settings

log = logging.getLogger(__name__)


def record_usage(
    cluster: Cluster, ledger: Ledger, settings: Settings, pods: list[Object], at: datetime, submission_id: str | None
) -> None:
    """`pods` are all that existed at that time, of one submission or of all."""
    if unwatched := billing.record_pods(ledger, lifetimes(pods, settings), at, submission_id):
        billing.record_ends(ledger, {uid: min(end, at) for uid, end in _ends(cluster).items() if uid in unwatched})


def _ends(cluster: Cluster) -> dict[str, datetime]:
    """By the pod's UID. The kubelet's event says when it stopped a pod, and outlives that by an hour."""
    try:
        events = cluster.find(Resource.EVENT, {}, {"reason": "Killing"})
    except ClusterError as error:
        log.warning("Could not read when pods were stopped: %s", error.message)
        return {}
    stops = sorted(
        (each["lastTimestamp"], each["involvedObject"].get("uid")) for each in events if each.get("lastTimestamp")
    )
    return {uid: datetime.fromisoformat(time) + timedelta(seconds=LEAST_DRAIN_S + 0.5) for time, uid in stops}
