"""Alerts on-call, for the platform's faults only."""

import pkgutil

from airflow.sdk import Context

from slipway.core.errors import Code, Owner
from slipway.provider.run import TaskFailedError
from slipway.settings import Settings


def page_on_call(context: Context) -> None:
    """The failure callback of each DAG's last task. The notifier's templates can use `slipway_failure`."""
    error = context.get("exception")
    if isinstance(error, TaskFailedError):
        # A cancellation is deliberate, so it needs no alert.
        expected = error.failure.owner is Owner.SUBMITTER or error.failure.code is Code.CANCELLED
        if expected and not error.cleanup_failed:
            return
    alert(context, str(error))


def alert(context: Context, text: str) -> None:
    if path := Settings.load().notifier:
        notifier = pkgutil.resolve_name(path)
        notifier({**context, "slipway_failure": text})
