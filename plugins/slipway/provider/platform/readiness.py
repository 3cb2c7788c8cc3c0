"""Checks the platform: before any pod starts, and again before an error is blamed on the submitter."""

from collections.abc import Iterable
from contextlib import closing

from airflow.sdk.execution_time.supervisor import ensure_secrets_backend_loaded

from slipway.checkpoint.adapter.lora import is_adapter
from slipway.cluster import checks
from slipway.cluster.api import Resource
from slipway.cluster.objects.manifests import (
    inference_service,
    inspector_pod,
    inspector_pod_name,
    quantizer_pod,
    quantizer_pod_name,
)
from slipway.core.errors import Code, SlipwayError
from slipway.core.ticket import Ticket
from slipway.planning.plan import BuildPlan, Plan
from slipway.provider.hooks import PlatformHook
from slipway.provider.repos import NO_ACCESS, UsersRepos
from slipway.storage.formats import SPEC_NAME
from slipway.storage.keys import builds_uri, spec_uri


def check_secrets_backends(hook: PlatformHook, errors: Iterable[SlipwayError]) -> None:
    """Raises if a repo was refused because the Hub token could not be looked up.

    Airflow takes a secrets backend that is down for one that lacks the connection, so this asks each backend itself.
    """
    if not any(error.code in NO_ACCESS for error in errors) or hook.hub_token:
        return
    conn_id = hook.settings.hub_conn_id
    for backend in ensure_secrets_backend_loaded():
        try:
            found = backend.get_connection(conn_id=conn_id)
            if not (found and found.password):
                continue
            problem = "did not answer at first"
        except Exception as error:  # Each backend fails in its own way.
            problem = f"failed with {type(error).__name__}"
        message = f"The Hub token in the connection {conn_id} could not be read: {type(backend).__name__} {problem}."
        raise SlipwayError(Code.INTERNAL_ERROR, message, "Retry when the secrets backend is back.")


def blame_pod_token(error: SlipwayError, hook: PlatformHook, plan: BuildPlan, user: str | None) -> SlipwayError:
    """A repo that a pod cannot read, and Airflow can, shows that the pod's own token is wrong."""
    if error.code not in NO_ACCESS:
        return error
    commits = {plan.repo: plan.commit}
    if plan.base_repo and plan.base_commit:
        commits[plan.base_repo] = plan.base_commit
    try:
        for name, commit in commits.items():
            with closing(UsersRepos(hook, user).open(name, commit)) as repo:
                repo.read_json("adapter_config.json" if is_adapter(repo) else "config.json")
    except SlipwayError as again:
        return again
    message = f"The pod cannot read {' or '.join(commits)}, although Airflow can."
    remedy = f"Put the platform's Hub token in the Secret {hook.settings.hub_secret}, then retry."
    return SlipwayError(Code.HUB_UNAVAILABLE, message, remedy, permanent=True)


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
