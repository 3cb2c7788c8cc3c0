"""The logs of a run's tasks, read from Airflow as the caller, and of its submission's pods."""

from collections.abc import Sequence

from slipway.client.task_logs import task_logs
from slipway.cluster.state.activity import pod_logs
from slipway.core.errors import SlipwayError
from slipway.core.secrets import redact
from slipway.core.text import printable, shorten
from slipway.provider.hooks import PlatformHook
from slipway.reports.logs import Log, Logs
from slipway.web.airflow_api import AirflowApi
from slipway.web.threads import within

_MAX_LINES, _MAX_LINE_CHARS = 2000, 4000
_CLUSTER_TIMEOUT_S = 5


def of_run(airflow: AirflowApi, dag_id: str, run_id: str) -> Logs:
    if airflow.run(dag_id, run_id) is None:
        return Logs(logs=(_log("run", [f"Airflow no longer has the run {run_id}, so its logs cannot be read."]),))
    found = task_logs(lambda path, query: airflow.read_run(dag_id, run_id, path, query))
    return Logs(logs=tuple(_log(name, lines) for name, lines in found))


def with_pods(logs: Logs, platform: PlatformHook, submission_id: str) -> Logs:
    """The logs of pods that have ended are in those of their tasks."""
    try:
        found = within(
            _CLUSTER_TIMEOUT_S, lambda: pod_logs(platform.cluster, submission_id, platform.settings, _MAX_LINES + 1)
        )
        pods = [_log(f"pod/{name}", text.splitlines()) for name, text in found.items()]
    except (SlipwayError, TimeoutError) as error:
        pods = [_log("pods", [f"Their logs could not be read. {error}"])]
    return Logs(logs=(*logs.logs, *pods))


def _log(name: str, lines: Sequence[str]) -> Log:
    left_out = [f"(Only the last {_MAX_LINES:,} lines are shown.)"] if len(lines) > _MAX_LINES else []
    shown = (printable(shorten(redact(line), _MAX_LINE_CHARS)) for line in lines[-_MAX_LINES:])
    return Log(name=name, lines=(*left_out, *shown))
