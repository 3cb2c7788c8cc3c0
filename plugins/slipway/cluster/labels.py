"""The labels that say whose a pod or service is."""

from datetime import datetime

from slipway.cluster.api import Object
from slipway.core.ticket import Ticket
from slipway.settings import Settings

INSTALLATION = "slipway/installation"
SUBMISSION = "slipway/submission"
"""A shared service has its own name here, which no submission may have for its id."""
ATTEMPT = "slipway/attempt"
ROLE = "slipway/role"
RUN_ANNOTATION = "slipway/run"
PORT_ANNOTATION = "slipway/port"
"""Where a pod listens, if not on its container's port."""
KSERVE_SERVICE = "serving.kserve.io/inferenceservice"
STOP_ANNOTATION = "serving.kserve.io/stop"
"""With it, KServe keeps an InferenceService and deletes all that it made for it."""
KNATIVE_REVISION = "serving.knative.dev/revision"
MANAGED = {"app.kubernetes.io/managed-by": "slipway"}


def selector(settings: Settings, submission_id: str | None = None) -> dict[str, str]:
    return {INSTALLATION: settings.installation} | ({SUBMISSION: submission_id} if submission_id else {})


def labels_for(ticket: Ticket, role: str, settings: Settings) -> dict[str, str]:
    ours = MANAGED | {ATTEMPT: str(ticket.attempt), ROLE: role}
    own: dict[str, str] = getattr(settings, f"{role}_labels", {})
    return settings.labels | own | ours | selector(settings, ticket.submission_id)


def label(found: Object, key: str) -> str | None:
    labels: dict[str, str] = found["metadata"].get("labels") or {}
    return labels.get(key)


def attempt_of(found: Object) -> int:
    attempt = label(found, ATTEMPT) or ""
    return int(attempt) if attempt.isdecimal() else 0


def belongs_to(found: Object, ticket: Ticket, settings: Settings) -> bool:
    """Whether a pod or service belongs to the ticket's submission, in any attempt."""
    return (label(found, INSTALLATION), label(found, SUBMISSION)) == (settings.installation, ticket.submission_id)


def created_at(found: Object) -> datetime:
    return datetime.fromisoformat(found["metadata"]["creationTimestamp"])


def is_stopped(service: Object) -> bool:
    return bool(service["metadata"].get("annotations", {}).get(STOP_ANNOTATION) == "true")


def is_going(found: Object) -> bool:
    return "deletionTimestamp" in found["metadata"]
