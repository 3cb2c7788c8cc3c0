"""What a portal or a script can ask of Slipway."""

import copy
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, datetime
from typing import Any, NamedTuple, Self
from urllib.parse import quote, urlencode

from slipway.accounts.keys import Key, NewKey
from slipway.accounts.rights import Team, Transfer
from slipway.accounts.sources import HubToken
from slipway.accounts.usage import Period, TokenUsage, Usage
from slipway.arenas.arena import Arena, ArenaSummary, Standing
from slipway.chat.protocol import Conversation, Prediction
from slipway.client.pushing import OnProgress, Pusher, with_pushes
from slipway.client.session import ApiError, Session
from slipway.client.streams import read_reply
from slipway.client.task_logs import task_logs
from slipway.core.dags import DEPLOY_DAG, Started
from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import refusal
from slipway.evaluation.comparison import DEFAULT_CONVERSATIONS, Comparison, ComparisonEvent, Round
from slipway.evaluation.suites.results import CaseResult, Evaluation, Suite
from slipway.reports.applied import Applied, Scope
from slipway.reports.lists import Page, RunPage
from slipway.reports.previews import Previewed
from slipway.reports.report import Log, Logs, Report
from slipway.serving.endpoints import Endpoint, EndpointDetail
from slipway.serving.kept_text import KeptText, TextRule
from slipway.serving.requests import RecordedRequest
from slipway.serving.service import RunningService
from slipway.storage.pushes import Push, PushRequest, PushState
from slipway.submission.intake.limits import INTEGERS, check_limits
from slipway.submission.intake.validate import Validation, unwrap_conf
from slipway.submission.model import Submission
from slipway.submission.status import Action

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


def _endpoint_path(name: str) -> str:
    return f"{_API}/endpoints/{quote(name, safe='')}"


def _arena_path(name: str) -> str:
    return f"{_API}/arenas/{quote(name, safe='')}"


def _request_path(request_id: str) -> str:
    return f"{_API}/requests/{quote(request_id, safe='')}"


def _query(**given: object) -> dict[str, str]:
    return {name: str(value) for name, value in given.items() if value is not None}


def _as_json(submission: Submission | Mapping[str, Any]) -> Any:
    """A credential is refused here, since Airflow would keep it for good."""
    record = submission.as_conf() if isinstance(submission, Submission) else dict(submission)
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
        self.session, self._tag = Session(url, username, password, token), ""

    def tagging(self, tag: str) -> Self:
        """The same client, with `tag` in the id of each run that it starts."""
        (tagged := copy.copy(self))._tag = tag
        return tagged

    def unfinished_runs(self, user: str, tag: str) -> list[Started]:
        query = {"run_id_pattern": tag, "state": ["queued", "running"], "limit": 100}
        found = self.session.call("GET", "/api/v2/dags/~/dagRuns", params=query)["dag_runs"]
        theirs = (run for run in found if run["triggering_user_name"] == user)
        return [Started(dag_id=run["dag_id"], run_id=run["dag_run_id"]) for run in theirs]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.session.close()

    def push(
        self, folder: str | os.PathLike[str], *, team: str | None = None, on_progress: OnProgress | None = None
    ) -> str:
        """Checks the folder, sends what the platform lacks of it, and returns its `model_repo`."""

        def ask(request: PushRequest) -> PushState:
            return PushState.model_validate(self.session.call("POST", f"{_API}/pushes", json=request.model_dump()))

        return Pusher(os.fspath(folder), ask, on_progress).push(team)

    def with_pushes(
        self,
        submission: Submission | Mapping[str, Any],
        on_progress: OnProgress | None = None,
        *,
        team: str | None = None,
    ) -> dict[str, Any]:
        """Pushes each repo that is a `Path`, or begins with `.`, `/` or `~`, and puts its address in its place."""
        record = submission.as_conf() if isinstance(submission, Submission) else dict(submission)
        team = record.get("team") or team
        return with_pushes(record, lambda folder: self.push(folder, team=team, on_progress=on_progress))

    def pushes(self) -> list[Push]:
        return list(map(Push.model_validate, self.session.call("GET", f"{_API}/pushes")))

    def remove_pushes(self, name: str) -> list[Push]:
        """Those of that name that no submission needs."""
        path = f"{_API}/pushes/{quote(name, safe='')}"
        return list(map(Push.model_validate, self.session.call("DELETE", path, repeatable=False)))

    def submit(
        self, submission: Submission | Mapping[str, Any], *, run_id: str | None = None, push: bool = True
    ) -> Started:
        """The run's id is chosen before the first try, so no retry can submit twice.

        A portal that passes on what its users typed gives `push=False`, so that they cannot name its own folders.
        """
        run = Started(dag_id=DEPLOY_DAG, run_id=run_id or _new_run_id() + self._tag)
        conf = _as_json(self.with_pushes(submission) if push else submission)
        body = {"dag_run_id": run.run_id, "logical_date": None, "conf": conf}
        try:
            self.session.call("POST", f"/api/v2/dags/{DEPLOY_DAG}/dagRuns", json=body)
        except ApiError as error:
            if error.status in (400, 422):
                raise SlipwayError(Code.INVALID_SUBMISSION, error.message, "Correct that and submit again.") from error
            if error.status != 409:
                raise
            found = self.session.call("GET", _run_path(run))
            if found["conf"] != conf or self.session.username not in (None, found["triggering_user_name"]):
                message = f"The run {run.run_id} exists, with another submission or from another user."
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

    def state(self, run: Started) -> str | None:
        """Airflow's: queued, running, success or failed. None if there is no such run."""
        try:
            return str(self.session.call("GET", _run_path(run))["state"])
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def report(self, submission_id: str) -> Report:
        return Report.model_validate(self.session.call("GET", _submission_path(submission_id)))

    def run_report(self, run_id: str, try_number: int | None = None) -> Report:
        """With a number from its `tries`, as it was when that try ended."""
        path = f"{_API}/runs/{quote(run_id, safe='')}"
        return Report.model_validate(self.session.call("GET", path, params=_query(**{"try": try_number})))

    def submissions(self, **filters: Any) -> Page:
        """Newest first. It takes the fields of `Filters`."""
        return Page.model_validate(self.session.call("GET", f"{_API}/submissions", params=_query(**filters)))

    def runs(self, **filters: Any) -> RunPage:
        """Deploy runs, refused ones included. It takes the fields of `Filters`."""
        return RunPage.model_validate(self.session.call("GET", f"{_API}/runs", params=_query(**filters)))

    def validate(self, submission: Submission | Mapping[str, Any]) -> Validation:
        """Against the platform's own limits."""
        return Validation.model_validate(self.session.call("POST", f"{_API}/validate", json=_as_json(submission)))

    def preflight(self, submission: Submission | Mapping[str, Any]) -> Previewed:
        """Also checks the repos, with your own rights."""
        return Previewed.model_validate(self.session.call("POST", f"{_API}/preflight", json=_as_json(submission)))

    def applied(self, apply: int = 0, teams: Sequence[str] = ()) -> Applied:
        """`apply` is the number of the one that asks, and `teams` are those that its files name."""
        query = {"apply": apply, "team": list(teams)}
        return Applied.model_validate(self.session.call("GET", f"{_API}/applied", params=query))

    def begin_apply(self, scope: Scope, requested_at: datetime) -> int:
        body = {"scope": scope.model_dump(mode="json"), "requested_at": requested_at.isoformat()}
        return int(self.session.call("POST", f"{_API}/applied", json=body))

    def teams(self) -> list[Team]:
        return list(map(Team.model_validate, self.session.call("GET", f"{_API}/teams")))

    def set_team(self, name: str, members: Sequence[str]) -> Team:
        """`members` replace those that it has."""
        path = f"{_API}/teams/{quote(name, safe='')}"
        return Team.model_validate(self.session.call("POST", path, json={"members": list(members)}))

    def transfer(self, from_owner: str, to_owner: str) -> Transfer:
        """Moves all of one user's or team's submissions, endpoints, arenas, suites, pushes and keys."""
        body = {"from_owner": from_owner, "to_owner": to_owner}
        return Transfer.model_validate(self.session.call("POST", f"{_API}/transfer", json=body, repeatable=False))

    def hub_token(self) -> HubToken:
        return HubToken.model_validate(self.session.call("GET", f"{_API}/hub-token"))

    def set_hub_token(self, token: str) -> HubToken:
        return HubToken.model_validate(self.session.call("POST", f"{_API}/hub-token", json={"token": token}))

    def remove_hub_token(self) -> HubToken:
        return HubToken.model_validate(self.session.call("DELETE", f"{_API}/hub-token"))

    def chat(self, submission_id: str, conversation: Conversation, *, temperature: float | None = None) -> Prediction:
        path = f"{_submission_path(submission_id)}/chat?{urlencode(_query(temperature=temperature))}"
        return Prediction.model_validate(
            self.session.call("POST", path, json=conversation.model_dump(), repeatable=False)
        )

    def stream_chat(
        self,
        submission_id: str,
        conversation: Conversation,
        on_text: Callable[[str], None],
        *,
        temperature: float | None = None,
    ) -> Prediction:
        """Samples one candidate, and gives each part of it to `on_text` as it is written."""
        path = f"{_submission_path(submission_id)}/chat/stream?{urlencode(_query(temperature=temperature))}"
        return read_reply(self.session.events(path, conversation.model_dump()), on_text)

    def act(
        self, submission_id: str, action: Action, changes: Mapping[str, Any] | None = None, *, force: bool = False
    ) -> Started:
        """Retry, resubmit (with `changes`), redeploy, deactivate or tear down. `force` ends one behind an endpoint."""
        return self._start(
            "POST",
            f"{_submission_path(submission_id)}/{action}",
            json=_as_json(changes or {}),
            params=_query(force=force or None),
            repeatable=action != Action.RETRY,  # A retry starts no new run, so the key does not protect it.
        )

    def cancel(self, run_id: str) -> Started:
        """Stops a deploy run, even one that has no submission yet, and removes what it has made."""
        return self._start("POST", f"{_API}/runs/{quote(run_id, safe='')}/cancel")

    def scale(self, submission_id: str, min_replicas: int, max_replicas: int | None = None) -> Started:
        body = {"min_replicas": min_replicas, "max_replicas": max_replicas}
        return self._start("POST", f"{_submission_path(submission_id)}/scale", json=body)

    def promote(
        self,
        submission_id: str,
        endpoint: str,
        *,
        open: bool | None = None,
        canary: bool = False,
        skip_evals: Sequence[str] = (),
    ) -> Started:
        """`open` says whether the endpoint needs no key. None leaves that as it is."""
        body = {"submission_id": submission_id, "open": open, "canary": canary, "skip_evals": list(skip_evals)}
        return self._start("POST", f"{_endpoint_path(endpoint)}/promote", json=body)

    def split(self, endpoint: str, weights: Mapping[str, int], *, skip_evals: Sequence[str] = ()) -> Started:
        body = {"weights": dict(weights), "skip_evals": list(skip_evals)}
        return self._start("POST", f"{_endpoint_path(endpoint)}/split", json=body)

    def rollback(self, endpoint: str, *, leaving: str | None = None) -> Started:
        """With `leaving`, it is refused unless the endpoint still serves that submission."""
        return self._start("POST", f"{_endpoint_path(endpoint)}/rollback", json={"leaving": leaving})

    def set_access(self, endpoint: str, *, open: bool) -> Started:
        """Changes only whether its callers need a key."""
        return self._start("POST", f"{_endpoint_path(endpoint)}/access", json={"open": open})

    def delete_endpoint(self, endpoint: str) -> Started:
        return self._start("DELETE", _endpoint_path(endpoint))

    def services(self) -> list[RunningService]:
        return list(map(RunningService.model_validate, self.session.call("GET", f"{_API}/services")))

    def endpoints(self) -> list[Endpoint]:
        return list(map(Endpoint.model_validate, self.session.call("GET", f"{_API}/endpoints")))

    def endpoint(self, name: str) -> EndpointDetail:
        return EndpointDetail.model_validate(self.session.call("GET", _endpoint_path(name)))

    def request(self, request_id: str) -> RecordedRequest:
        """By an answer's `id`, or its `x-request-id`."""
        return RecordedRequest.model_validate(self.session.call("GET", _request_path(request_id)))

    def requests(self, **filters: Any) -> list[RecordedRequest]:
        """Newest first. It takes the fields of `RequestFilters`."""
        found = self.session.call("GET", f"{_API}/requests", params=_query(**filters))
        return list(map(RecordedRequest.model_validate, found))

    def keep_text(self, endpoint: str, rule: TextRule | None) -> Endpoint:
        """None turns it off, and deletes what was kept."""
        method, body = ("POST", rule.model_dump()) if rule else ("DELETE", None)
        return Endpoint.model_validate(self.session.call(method, f"{_endpoint_path(endpoint)}/text", json=body))

    def kept_text(self, request_id: str) -> KeptText:
        return KeptText.model_validate(self.session.call("GET", f"{_request_path(request_id)}/text"))

    def add_case(
        self, request_id: str, suite: str, *, expected: str | None = None, asserts: Sequence[Mapping[str, Any]] = ()
    ) -> Suite:
        """Adds a kept conversation to a suite. A new name makes one."""
        body = {"suite": suite, "expected": expected, "assert": list(asserts)}
        return Suite.model_validate(self.session.call("POST", f"{_request_path(request_id)}/case", json=body))

    def arenas(self) -> list[ArenaSummary]:
        return list(map(ArenaSummary.model_validate, self.session.call("GET", f"{_API}/arenas")))

    def arena(self, name: str) -> Arena:
        return Arena.model_validate(self.session.call("GET", _arena_path(name)))

    def set_arena_rules(self, name: str, *, retire: bool = False, **rules: Any) -> Arena:
        """It takes the fields of `Rules`, and leaves the others as they are. A new name makes an arena.

        Rules that would retire a member on the votes that it has already are refused, unless `retire` is set.
        """
        body = rules | {"retire": retire}
        return Arena.model_validate(self.session.call("POST", _arena_path(name), json=body))

    def delete_arena(self, name: str) -> Arena:
        """With its votes. Its members stay as they are. Returns it as it was."""
        return Arena.model_validate(self.session.call("DELETE", _arena_path(name), repeatable=False))

    def leaderboard(self, arena: str) -> list[Standing]:
        """Best first."""
        return list(self.arena(arena).leaderboard)

    def usage(
        self,
        *,
        since: date | None = None,
        until: date | None = None,
        period: Period = Period.MONTH,
        developer: str | None = None,
    ) -> list[Usage]:
        """GPU time from the start of `since` to the end of `until`, in UTC. By default, of this month so far."""
        query = _query(since=since, until=until, period=period, developer=developer)
        return list(map(Usage.model_validate, self.session.call("GET", f"{_API}/usage", params=query)))

    def token_usage(
        self,
        *,
        since: date | None = None,
        until: date | None = None,
        period: Period = Period.MONTH,
        developer: str | None = None,
    ) -> list[TokenUsage]:
        """Requests and tokens by key and model. `developer` is the keys' owner."""
        query = _query(since=since, until=until, period=period, developer=developer)
        return list(map(TokenUsage.model_validate, self.session.call("GET", f"{_API}/usage/tokens", params=query)))

    def create_key(
        self,
        name: str,
        models: Sequence[str] = (),
        *,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
        expires: str | None = None,
        team: str | None = None,
    ) -> NewKey:
        """Without `models`, it opens all that you own. `expires` is a length of time, such as 30d."""
        limits = {"requests_per_minute": requests_per_minute, "tokens_per_minute": tokens_per_minute}
        body = {"name": name, "models": list(models), "expires": expires, "team": team, **limits}
        return NewKey.model_validate(self.session.call("POST", f"{_API}/keys", json=body, repeatable=False))

    def keys(self) -> list[Key]:
        return list(map(Key.model_validate, self.session.call("GET", f"{_API}/keys")))

    def revoke_key(self, name: str, *, owner: str | None = None) -> Key:
        path = f"{_API}/keys/{quote(name, safe='')}"
        return Key.model_validate(self.session.call("DELETE", path, params=_query(owner=owner), repeatable=False))

    def add_suite(
        self, name: str | None, data: bytes, filename: str, *, judge: str | None = None, team: str | None = None
    ) -> Suite:
        """`data` is the file. Without a name it is given one, and kept for a week."""
        query = _query(name=name, filename=filename, judge=judge, team=team)
        return Suite.model_validate(self.session.call("POST", f"{_API}/evals", params=query, content=data))

    def suites(self) -> list[Suite]:
        return list(map(Suite.model_validate, self.session.call("GET", f"{_API}/evals")))

    def remove_suite(self, name: str) -> Suite:
        path = f"{_API}/evals/{quote(name, safe='')}"
        return Suite.model_validate(self.session.call("DELETE", path, repeatable=False))

    def require_suite(
        self, endpoint: str, suite: str, *, min_score: float | None = None, max_drop: float | None = None
    ) -> Started:
        path = f"{_endpoint_path(endpoint)}/evals/{quote(suite, safe='')}"
        return self._start("POST", path, json={"min_score": min_score, "max_drop": max_drop})

    def drop_suite(self, endpoint: str, suite: str) -> Started:
        return self._start("DELETE", f"{_endpoint_path(endpoint)}/evals/{quote(suite, safe='')}")

    def evaluate(
        self,
        submission_id: str,
        suite: str,
        *,
        against: str | None = None,
        min_score: float | None = None,
        max_drop: float | None = None,
    ) -> Started:
        """Wait for the run, and then read `run_evaluations`."""
        body = {"suite": suite, "against": against, "min_score": min_score, "max_drop": max_drop}
        return self._start("POST", f"{_submission_path(submission_id)}/eval", json=body)

    def evaluations(self, submission_id: str) -> list[Evaluation]:
        """The latest on each suite."""
        return list(
            map(Evaluation.model_validate, self.session.call("GET", f"{_submission_path(submission_id)}/evals"))
        )

    def run_evaluations(self, run_id: str) -> list[Evaluation]:
        path = f"{_API}/runs/{quote(run_id, safe='')}/evals"
        return list(map(Evaluation.model_validate, self.session.call("GET", path)))

    def cases(self, evaluation: Evaluation) -> Iterator[CaseResult]:
        """All of them, in order."""
        path, after = f"{_submission_path(evaluation.submission_id)}/evals/cases", 0
        while page := self.session.call("GET", path, params={"evaluation": evaluation.id, "after": after}):
            yield from map(CaseResult.model_validate, page)
            after = page[-1]["case"]

    def compare(
        self,
        a: str,
        b: str,
        conversations: Sequence[Conversation] = (),
        *,
        count: int = DEFAULT_CONVERSATIONS,
        judge: str | None = None,
        on_round: Callable[[Round], None] | None = None,
    ) -> Comparison:
        """Both answer `conversations`, or `count` of Slipway's own, and the reward model of `judge` scores them."""
        body = {"a": a, "b": b, "judge": judge, "count": count}
        given = [each.model_dump() for each in conversations]
        for data in self.session.events(f"{_API}/compare", body | {"conversations": given}):
            if (event := ComparisonEvent.model_validate_json(data)).comparison:
                return event.comparison
            if event.problem:
                raise SlipwayError(event.problem.code, event.problem.message, event.problem.remedy)
            if event.round and on_round:
                on_round(event.round)
        raise SlipwayError(Code.CLUSTER_NOT_READY, "The stream ended before the comparison did.", "Try again.")

    def logs(self, run: Started, task: str | None = None) -> Iterator[tuple[str, list[str]]]:
        """The log of every try of each task, in the order in which they started."""
        return task_logs(lambda path, query: self.session.call("GET", _run_path(run) + path, params=query), task)

    def submission_logs(self, submission_id: str) -> tuple[Log, ...]:
        """The logs of its deploy run's tasks, and then those of the pods that it still has."""
        return Logs.model_validate(self.session.call("GET", f"{_submission_path(submission_id)}/logs")).logs

    def activities(self, submission_id: str) -> list[str]:
        """What its pods are doing or waiting for, while it is pending."""
        return list(self.session.call("GET", f"{_submission_path(submission_id)}/activities"))

    def run_logs(self, run_id: str) -> tuple[Log, ...]:
        return Logs.model_validate(self.session.call("GET", f"{_API}/runs/{quote(run_id, safe='')}/logs")).logs

    def _start(self, method: str, path: str, **options: Any) -> Started:
        headers = {"Idempotency-Key": uuid.uuid4().hex[:12] + self._tag}
        return Started.model_validate(self.session.call(method, path, headers=headers, **options))
