"""The pages for suites, and for the cases of an evaluation."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response
from fastapi.responses import RedirectResponse

from slipway.evaluation.suites.results import Suite
from slipway.ledger.evals import evaluation_queries
from slipway.web import lookups
from slipway.web.access import Platform
from slipway.web.addresses import PREFIX, address
from slipway.web.airflow_api import Airflow
from slipway.web.api import eval_routes
from slipway.web.api.eval_routes import Number, Reader
from slipway.web.pages.rendering import page
from slipway.web.pages.viewer import Viewer
from slipway.web.threads import in_own_thread

router = APIRouter(include_in_schema=False)
_CASES = 100


@router.get("/evals")
@in_own_thread
def suites(
    listed: Annotated[list[Suite], Depends(eval_routes.list_suites)], platform: Platform, airflow: Airflow
) -> Response:
    return page("suites", suites=listed, viewer=Viewer(platform, airflow))


@router.get("/submissions/{submission_id}/evals")
@in_own_thread
def cases(
    submission_id: str,
    platform: Platform,
    reader: Reader,
    evaluation: Number = 0,
    after: Number = 0,
    flipped: bool = False,
) -> Response:
    row = lookups.submission_row(platform, submission_id)
    if not evaluation:
        return RedirectResponse(address(PREFIX, "submissions", row.id), 303)
    found, shown = evaluation_queries.with_cases(
        platform.ledger, row.id, evaluation, reader, after=after, limit=_CASES + 1, only_flipped=flipped
    )
    return page("cases", evaluation=found, cases=shown[:_CASES], has_more=len(shown) > _CASES, flipped=flipped)
