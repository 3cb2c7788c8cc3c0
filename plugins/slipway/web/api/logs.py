"""The logs of a run's tasks, read from Airflow as the caller, and of its submission's pods."""

from collections.abc import Sequence

from slipway.client.task_logs import task_logs
from slipway.cluster.state.activity import activities, pod_logs
from slipway.core.errors import SlipwayError
from slipway.core.secrets import redact
from slipway.core.text import printable, shorten
from slipway.ledger.tables import SubmissionRow
from slipway.pod_main import READY
from slipway.provider.hooks import PlatformHook
from slipway.reports.report import Log, Logs
from slipway.submission.status import Status
from slipway.web.airflow_api import AirflowApi
from slipway.web.threads import within

_MAX_LINES, _MAX_LINE_CHARS = 2000, 4000
_CLUSTER_TIMEOUT_S, _ACTIVITY_TIMEOUT_S = 5, 2


def of_run(airflow: AirflowApi, dag_id: str, run_id: str) -> Logs:
    if airflow.run(dag_id, run_id) is None:
        return Logs(logs=(_log("run", ["Airflow no longer has this run, so its logs cannot be read."]),))
    found = task_logs(lambda path, query: airflow.read_run(dag_id, run_id, path, query))
    return Logs(logs=tuple(_log(name, lines) for name, lines in found))


def with_pods(logs: Logs, platform: PlatformHook, row: SubmissionRow, user: str) -> Logs:
    """The logs of pods that have ended are in those of their tasks."""

    def read(name: str) -> dict[str, list[str]]:
        found = pod_logs(platform.cluster, name, platform.settings, _MAX_LINES + 1)
        return {pod: text.splitlines() for pod, text in found.items()}

    try:
        found = within(_CLUSTER_TIMEOUT_S, lambda: read(row.id))
        if row.attached and (service := row.shared_service):
            shared, is_admin = within(_CLUSTER_TIMEOUT_S, lambda: read(service)), user in platform.settings.admins
            found |= {pod: lines if is_admin else _without_neighbours(lines, row.id) for pod, lines in shared.items()}
        pods = [_log(f"pod/{name}", lines) for name, lines in found.items()]
    except (SlipwayError, TimeoutError) as error:
        pods = [_log("pods", [f"Their logs could not be read. {error}"])]
    return Logs(logs=(*logs.logs, *pods))


def activities_of(platform: PlatformHook, row: SubmissionRow) -> list[str]:
    """Nothing if the cluster does not answer in time. The report still has the stage."""
    if row.status is not Status.PENDING:
        return []
    names = [row.id, row.shared_service] if row.attached and row.shared_service else [row.id]
    try:
        return within(
            _ACTIVITY_TIMEOUT_S,
            lambda: [said for name in names for said in activities(platform.cluster, name, platform.settings)],
        )
    except (SlipwayError, TimeoutError):
        return []


def _without_neighbours(lines: Sequence[str], submission_id: str) -> list[str]:
    """Once a shared pod serves, its errors could quote other owners' models and callers."""
    whole = 0 if len(lines) > _MAX_LINES else len(lines)  # A log that was cut has lost its start.
    started = next((place + 1 for place, line in enumerate(lines[:whole]) if READY.partition("%")[0] in line), whole)
    own = [line for line in lines[started:] if f" {submission_id}:" in line]
    return [*lines[:started], *own, "(This pod is shared. Only admins see all that it logged after its start.)"]


def _log(name: str, lines: Sequence[str]) -> Log:
    left_out = [f"(Only the last {_MAX_LINES:,} lines are shown.)"] if len(lines) > _MAX_LINES else []
    shown = (printable(shorten(redact(line), _MAX_LINE_CHARS)) for line in lines[-_MAX_LINES:])
    return Log(name=name, lines=(*left_out, *shown))
