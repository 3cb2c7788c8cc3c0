"""The pages. They are rendered here, escaped by default, and one small script keeps them fresh."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import jinja2
from airflow.api_fastapi.core_api.security import GetUserDep
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import FileResponse, HTMLResponse, RedirectResponse

from slipway.core.dag_ids import DEPLOY_DAG
from slipway.core.errors import Code
from slipway.core.report import Action, Page, Status
from slipway.core.text import format_size, printable
from slipway.ledger import reports
from slipway.prompts.example import EXAMPLE, preview_prompt
from slipway.web import actions, charts, lookups
from slipway.web.access import Platform, may_act
from slipway.web.addresses import PREFIX, address
from slipway.web.airflow_api import Airflow
from slipway.web.routes import list_submissions
from slipway.web.threads import in_own_thread

router = APIRouter(include_in_schema=False)

_HERE = Path(__file__).parent
_RECENT_REFUSALS = 5


def _age(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    units = (("d", 86_400), ("h", 3600), ("min", 60))
    return next((f"{seconds // length:.0f} {unit}" for unit, length in units if seconds >= length), f"{seconds:.0f} s")


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    # Plain strings are other people's text. Markup is ours.
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_templates.filters |= {"age": _age, "size": format_size}
_templates.globals |= {"address": address, "PREFIX": PREFIX, "DEPLOY_DAG": DEPLOY_DAG, "charts": charts}


def page(template: str, status_code: int = 200, **values: Any) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(f"{template}.html").render(values), status_code)


@router.get("/")
@in_own_thread
def submissions(request: Request, listed: Annotated[Page, Depends(list_submissions)], platform: Platform) -> Response:
    query = {key: value for key, value in request.query_params.items() if value}
    refusals = [] if query else reports.recent_refusals(platform.ledger, _RECENT_REFUSALS)
    return page("submissions", listed=listed, query=query, refusals=refusals, statuses=Status, codes=Code)


@router.get("/submissions/{submission_id}")
@in_own_thread
def submission(submission_id: str, request: Request, user: GetUserDep, platform: Platform) -> Response:
    row, report = lookups.submission(platform, submission_id)

    def is_allowed(action: Action) -> bool:
        try:
            may_act(action, request, user)
        except HTTPException:
            return False
        return True

    return page(
        "submission",
        report=report,
        closing=row.closing,
        builds_expire_at=row.builds_expire_at,
        actions=list(filter(is_allowed, actions.offered(row))),
        layer_errors=reports.layer_errors(platform.ledger, row.id),
        prompt=preview_prompt(row.served.formatter),
        example=EXAMPLE,
    )


@router.get("/runs/{run_id}")
@in_own_thread
def run(run_id: str, platform: Platform, airflow: Airflow) -> Response:
    report = lookups.run(platform, airflow, run_id)
    if report.submission_id:
        return RedirectResponse(address(PREFIX, "submissions", report.submission_id), 303)
    return page("run", report=report, closing=None, builds_expire_at=None)


@router.get("/static/{name}")
@in_own_thread
def static(name: Literal["icon.svg", "pages.css", "pages.js"]) -> Response:
    return FileResponse(_HERE / "static" / name)
