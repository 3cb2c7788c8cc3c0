"""Second looks at errors that seem to be the submitter's. They stay so only if the evidence points at their input."""

from collections.abc import Iterable
from contextlib import closing

from airflow.sdk.execution_time.supervisor import ensure_secrets_backend_loaded

from slipway.checkpoint.adapter.lora import is_adapter
from slipway.core.errors import Code, SlipwayError
from slipway.planning.plan import BuildPlan
from slipway.provider.hooks import PlatformHook
from slipway.provider.repos import NO_ACCESS, UsersRepos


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
