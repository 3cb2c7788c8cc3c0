"""What a portal or a script can ask of Slipway."""

import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self
from urllib.parse import quote

from slipway.client.session import ApiError, Session
from slipway.core.dag_ids import DEPLOY_DAG
from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import refusal
from slipway.core.protocol import Conversation, Prediction, StreamEvent
from slipway.core.report import Action, Page, Report, Started, Status
from slipway.core.submission import Submission
from slipway.intake.limits import INTEGERS, check_limits
from slipway.intake.validate import Validation, unwrap_conf

_API = "/slipway/api"


class Ended(NamedTuple):
    succeeded: bool
    """Whether the run did its job. A teardown can succeed while `report.failure` still has an earlier failure."""
    report: Report


def _new_run_id() -> str:
    """Ids sort by time. Among tasks of equal priority, Airflow's query tends to pick them in the order of their ids."""
    return f"submit__{time.time_ns() // 10**6:011x}{uuid.uuid4().hex[:12]}"


def _run_path(run: Started) -> str:
    return f"/api/v2/dags/{run.dag_id}/dagRuns/{quote(run.run_id, safe='')}"


def _submission_path(submission_id: str) -> str:
    return f"{_API}/submissions/{quote(submission_id, safe='')}"


def _as_json(submission: Submission | Mapping[str, Any]) -> Any:
    """A credential is refused here, since Airflow would keep it for good."""
    record = submission.model_dump(mode="json") if isinstance(submission, Submission) else dict(submission)
    if problem := check_limits(record):
        raise refusal([problem])
    # Values that Airflow cannot carry, such as NaN, are sent as text, so that `admit` can name the field.
    text = json.dumps(unwrap_conf(record), default=str, skipkeys=True)
    return json.loads(
        text, parse_constant=str, parse_int=lambda digits: n if (n := int(digits)) in INTEGERS else digits
    )


class Client:
    def __init__(
        self, url: str, username: str | None = None, password: str | None = None, *, token: str | None = None
    ) -> None:
        self.session = Session(url, username, password, token)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.session.close()

    def submit(self, submission: Submission | Mapping[str, Any], *, run_id: str | None = None) -> Started:
        """The run's id is chosen before the first try, so no retry can submit twice."""
        run = Started(dag_id=DEPLOY_DAG, run_id=run_id or _new_run_id())
        conf = _as_json(submission)
        body = {"dag_run_id": run.run_id, "logical_date": None, "conf": conf}
        try:
            self.session.call("POST", f"/api/v2/dags/{DEPLOY_DAG}/dagRuns", json=body)
        except ApiError as error:
            if error.status in (400, 422):
                raise SlipwayError(Code.INVALID_SUBMISSION, error.message, "Correct that and submit again.") from error
            if error.status != 409:
                raise
            if self.session.call("GET", _run_path(run))["conf"] != conf:
                message = f"The run {run.run_id} exists, with another submission."
                raise SlipwayError(Code.DUPLICATE_SUBMISSION, message, "Use a new run id.") from error
        return run

    def wait(
        self, run: Started, *, on_progress: Callable[[Report], None] | None = None, timeout_s: float | None = None
    ) -> Ended:
        """Until the run has ended, its teardown included. Raises `TimeoutError`, and the run goes on."""
        started = time.monotonic()
        while (state := self.session.call("GET", _run_path(run))["state"]) not in ("success", "failed"):
            if on_progress:
                on_progress(self.run_report(run.run_id))
            waited = time.monotonic() - started
            if timeout_s is not None and waited > timeout_s:
                raise TimeoutError(f"The run {run.run_id} is still {state} after {timeout_s:g} s.")
            time.sleep(min(0.5 + waited / 60, 5))
        report = self.run_report(run.run_id)
        if on_progress:
            on_progress(report)
        return Ended(state == "success", report)

    def report(self, submission_id: str) -> Report:
        return Report.model_validate(self.session.call("GET", _submission_path(submission_id)))

    def run_report(self, run_id: str) -> Report:
        return Report.model_validate(self.session.call("GET", f"{_API}/runs/{quote(run_id, safe='')}"))

    def submissions(
        self,
        *,
        status: Status | None = None,
        developer: str | None = None,
        code: Code | None = None,
        search: str | None = None,
        cursor: int | None = None,
        limit: int = 50,
    ) -> Page:
        query = {"status": status, "developer": developer, "code": code, "search": search, "cursor": cursor}
        params = {name: str(value) for name, value in (query | {"limit": limit}).items() if value is not None}
        return Page.model_validate(self.session.call("GET", f"{_API}/submissions", params=params))

    def validate(self, submission: Submission | Mapping[str, Any]) -> Validation:
        """Against the platform's own limits."""
        return Validation.model_validate(self.session.call("POST", f"{_API}/validate", json=_as_json(submission)))

    def chat(self, submission_id: str, conversation: Conversation) -> Prediction:
        path = f"{_submission_path(submission_id)}/chat"
        return Prediction.model_validate(
            self.session.call("POST", path, json=conversation.model_dump(), repeatable=False)
        )

    def stream_chat(self, submission_id: str, conversation: Conversation, on_text: Callable[[str], None]) -> Prediction:
        """Samples one candidate, and gives each part of it to `on_text` as it is written."""
        remedy = "Try again, or look at its pod."
        for data in self.session.events(f"{_submission_path(submission_id)}/chat/stream", conversation.model_dump()):
            if (event := StreamEvent.model_validate_json(data)).prediction:
                return event.prediction
            if event.error:
                raise SlipwayError(Code.BAD_REPLIES, event.error, remedy)
            on_text(event.text or "")
        raise SlipwayError(Code.CLUSTER_NOT_READY, "The stream ended before the reply did.", remedy)

    def act(self, submission_id: str, action: Action, changes: Mapping[str, Any] | None = None) -> Started:
        """Retry, resubmit (with `changes`), redeploy, deactivate or tear down."""
        answer = self.session.call(
            "POST",
            f"{_submission_path(submission_id)}/{action}",
            json=_as_json(changes or {}),
            headers={"Idempotency-Key": uuid.uuid4().hex[:12]},
            repeatable=action != Action.RETRY,  # A retry starts no new run, so the key does not protect it.
        )
        return Started.model_validate(answer)

    def logs(self, run: Started, task: str | None = None) -> Iterator[tuple[str, list[str]]]:
        """The log of each task's last try, in the order in which they started."""
        tasks = self.session.call("GET", f"{_run_path(run)}/taskInstances")["task_instances"]
        ran = [each for each in tasks if each["hostname"] and each["start_date"] and task in (None, each["task_id"])]
        for each in sorted(ran, key=lambda each: each["start_date"]):
            path = f"{_run_path(run)}/taskInstances/{each['task_id']}/logs/{each['try_number']}"
            entries = self.session.call("GET", path, params={"map_index": each["map_index"], "full_content": True})
            name = each["task_id"] + (f"[{each['rendered_map_index']}]" if each["map_index"] >= 0 else "")
            yield name, [line for entry in entries["content"] for line in _lines(entry)]


def _lines(entry: Mapping[str, Any]) -> Iterator[str]:
    if entry.get("timestamp") and not entry["event"].startswith("::"):
        yield f"{entry['timestamp'][11:19]} {entry['event']}"
        yield from (f"{error['exc_type']}: {error['exc_value']}" for error in entry.get("error_detail", [])[:1])
