"""Checks that the cluster and S3 are ready for a submission, before any pod is spent on it."""

from slipway.cluster import checks
from slipway.cluster.api import Resource
from slipway.cluster.objects.manifests import (
    inference_service,
    inspector_pod,
    inspector_pod_name,
    quantizer_pod,
    quantizer_pod_name,
)
from slipway.core.ticket import Ticket
from slipway.planning.plan import Plan
from slipway.provider.hooks import PlatformHook
from slipway.storage.formats import SPEC_NAME
from slipway.storage.keys import builds_uri, spec_uri


def check_platform(hook: PlatformHook, plan: Plan, service_name: str, ticket: Ticket) -> None:
    checks.check_kind(hook.cluster)
    checks.check_autoscaler(hook.cluster, hook.settings)
    checks.check_rights(hook.cluster)
    check_manifests(hook, plan, service_name, ticket)
    missing_buckets(hook)


def check_manifests(hook: PlatformHook, plan: Plan, service_name: str, ticket: Ticket) -> None:
    settings = hook.settings
    spec = spec_uri(settings.model_bucket, settings.installation, str(ticket.submission_id), ticket.attempt)
    service = inference_service(service_name, plan, spec + SPEC_NAME, "", ticket, settings)
    checks.dry_run(hook.cluster, Resource.INFERENCE_SERVICE, service)
    checks.dry_run(hook.cluster, Resource.POD, checks.pod_of(service))
    for build in plan.builds:
        uri = builds_uri(settings.model_bucket, settings.installation)
        checks.dry_run(hook.cluster, Resource.POD, quantizer_pod(quantizer_pod_name("0"), build, uri, ticket, settings))
    checks.dry_run(
        hook.cluster, Resource.POD, inspector_pod(inspector_pod_name("0", ticket), plan, "model", ticket, settings)
    )


def missing_buckets(hook: PlatformHook) -> list[str]:
    """The buckets that a run will have to create. Raises if S3 is unreachable or refuses access."""
    return [bucket for bucket in hook.buckets if not hook.store(f"s3://{bucket}").bucket_exists()]
