"""The JSON routes."""

import uuid
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Header, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BeforeValidator

from slipway.core.errors import Code
from slipway.core.protocol import Conversation, Prediction
from slipway.core.report import Action, Page, Report, Started, Status
from slipway.core.submission import Submission
from slipway.intake.validate import Validation, validate_file
from slipway.ledger import reports
from slipway.prompts.example import preview_prompt
from slipway.web import actions, lookups
from slipway.web.access import Platform, may_act
from slipway.web.airflow_api import Airflow
from slipway.web.chat import ask, ask_streaming
from slipway.web.problems import Problem, RefusedError
from slipway.web.threads import in_own_thread

router = APIRouter(prefix="/api", responses={"4XX": {"model": Problem}, "5XX": {"model": Problem}})

_MAX_JSON5_CHARS = 4096
_BlankIsNone = BeforeValidator(
    lambda value: (value.replace("\0", "").strip() or None) if isinstance(value, str) else value
)


class Previewed(Validation):
    prompt_preview: str | None = None


@router.get("/submissions")
@in_own_thread
def list_submissions(
    platform: Platform,
    status: Annotated[Status | None, _BlankIsNone] = None,
    developer: Annotated[str | None, _BlankIsNone] = None,
    code: Annotated[Code | None, _BlankIsNone] = None,
    search: Annotated[str | None, _BlankIsNone] = None,
    cursor: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> Page:
    """Newest first. Pass `next_cursor` as `cursor` for the next page."""
    return reports.list_submissions(
        platform.ledger, status=status, developer=developer, code=code, search=search, cursor=cursor, limit=limit
    )


@router.get("/submissions/{submission_id}")
@in_own_thread
def submission_report(submission_id: str, platform: Platform) -> Report:
    return lookups.submission(platform, submission_id)[1]


@router.get("/runs/{run_id}")
@in_own_thread
def run_report(run_id: str, platform: Platform, airflow: Airflow) -> Report:
    """For a caller that knows only its run. A refused run has a report too."""
    return lookups.run(platform, airflow, run_id)


@router.get("/schema")
@in_own_thread
def submission_schema() -> dict[str, Any]:
    """The JSON Schema of a submission as reports give it. Input may also use presets and top-level parameters."""
    return Submission.model_json_schema()


async def _raw_body(request: Request) -> bytes:
    return await request.body()


@router.post(
    "/validate", openapi_extra={"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}
)
@in_own_thread
def validate(body: Annotated[bytes, Depends(_raw_body)], platform: Platform) -> Previewed:
    """Checks a submission, as JSON or YAML, and shows a sample conversation in its templates."""
    found = validate_file(body, platform.settings, max_json5_chars=_MAX_JSON5_CHARS)
    preview = preview_prompt(found.submission.with_defaults(platform.settings).formatter) if found.submission else None
    return Previewed(**dict(found), prompt_preview=preview)


@router.post("/submissions/{submission_id}/chat")
async def chat(submission_id: str, conversation: Conversation, platform: Platform) -> Prediction:
    """Asks a deployed model for its next reply."""
    row, _ = await in_own_thread(lookups.submission)(platform, submission_id)
    return await ask(row, conversation, platform.settings.max_chats)


@router.post("/submissions/{submission_id}/chat/stream", response_class=StreamingResponse)
async def chat_stream(submission_id: str, conversation: Conversation, platform: Platform) -> StreamingResponse:
    """The same from one candidate, as server-sent events: `text` as it is written, then `prediction` or `error`."""
    row, _ = await in_own_thread(lookups.submission)(platform, submission_id)
    return await ask_streaming(row, conversation, platform.settings.max_chats)


@router.post("/submissions/{submission_id}/{action}", status_code=202, dependencies=[Depends(in_own_thread(may_act))])
@in_own_thread
def act(
    submission_id: str,
    action: Action,
    platform: Platform,
    airflow: Airflow,
    changes: Annotated[dict[str, Any] | None, Body(description="For resubmit: the fields to change.")] = None,
    idempotency_key: Annotated[str | None, Header(pattern=r"^[A-Za-z0-9_-]{1,64}$")] = None,
) -> Started:
    """Starts the run that does it. A request that is repeated with its key starts no second run."""
    row, report = lookups.submission(platform, submission_id)
    if changes and action is not Action.RESUBMIT:
        raise RefusedError(422, f"{action} takes no changes.", "Resubmit to change a submission.")
    if action is Action.RETRY:
        return actions.retry(airflow, row, report)
    return actions.start(
        airflow, row, action, idempotency_key or uuid.uuid4().hex[:12], changes or {}, platform.settings
    )
