"""The routes for GPU time and tokens."""

from datetime import UTC, date, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from slipway.accounts.usage import Period, TokenUsage, Usage, as_csv, tokens_as_csv
from slipway.core.frozen import Frozen
from slipway.ledger.accounts import usage_queries
from slipway.reports.lists import BlankIsNone
from slipway.web.access import Platform
from slipway.web.downloads import MAY_BE_CSV, csv_download
from slipway.web.parameters import ByText
from slipway.web.problems import RefusedError
from slipway.web.threads import in_own_thread

router = APIRouter()

_Day = Annotated[date | None, BlankIsNone]


class UsageFilters(Frozen):
    since: _Day = None
    until: _Day = None
    period: Period = Period.MONTH
    developer: ByText = None

    @property
    def days(self) -> tuple[date, date]:
        """By default, this month so far."""
        today, until = datetime.now(UTC).date(), self.until
        since = self.since or min(until or today, today).replace(day=1)
        if until and until < since:
            raise RefusedError(422, f"The period would end on {until}, before it begins on {since}.", "Swap the two.")
        return since, max(since, min(until or today, today))


class _UsageQuery(UsageFilters):
    format: Literal["json", "csv"] = "json"


@router.get("/usage", response_model=list[Usage], responses=MAY_BE_CSV)
@in_own_thread
def usage(platform: Platform, asked: Annotated[_UsageQuery, Query()]) -> list[Usage] | Response:
    """GPU time by developer and period, from the start of `since` to the end of `until`, in UTC."""
    rows = usage_queries.usage(platform.ledger, *asked.days, asked.period, asked.developer)
    return rows if asked.format == "json" else csv_download(as_csv(rows), "slipway-usage.csv")


@router.get("/usage/tokens", response_model=list[TokenUsage], responses=MAY_BE_CSV)
@in_own_thread
def token_usage(platform: Platform, asked: Annotated[_UsageQuery, Query()]) -> list[TokenUsage] | Response:
    """Requests and tokens by key, model and period. `developer` is the keys' owner."""
    rows = usage_queries.tokens(platform.ledger, *asked.days, asked.period, asked.developer)
    return rows if asked.format == "json" else csv_download(tokens_as_csv(rows), "slipway-tokens.csv")
