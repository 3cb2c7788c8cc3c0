"""`slipway usage`."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from slipway.accounts.usage import Period, as_csv, tokens_as_csv
from slipway.cli.connection import connect
from slipway.cli.conventions import AsCsv, AsJson, emit, require_one_format
from slipway.cli.tables import (
    show_token_usage,
    show_usage,
)

if TYPE_CHECKING:
    pass
_DAY = ["%Y-%m-%d"]


def usage(
    since: Annotated[datetime | None, typer.Option(formats=_DAY, help="The first day. Default: the month's.")] = None,
    until: Annotated[datetime | None, typer.Option(formats=_DAY, help="The last day. Default: today.")] = None,
    period: Annotated[Period, typer.Option(help="What each row adds up, in UTC.")] = Period.MONTH,
    developer: Annotated[str | None, typer.Option(help="Only this developer's.")] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Requests and tokens by key and model.")] = False,
    csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """Show GPU time by developer, failed runs included. Or tokens by key.

    Example: `slipway usage --since 2026-01-01 --period week --csv`
    """
    require_one_format(csv, as_json)
    first, last = (day.date() if day else None for day in (since, until))
    with connect() as client:
        if tokens:
            counts = client.token_usage(since=first, until=last, period=period, developer=developer)
            emit(counts, as_json, (lambda _: print(tokens_as_csv(counts), end="")) if csv else show_token_usage)
        else:
            rows = client.usage(since=first, until=last, period=period, developer=developer)
            emit(rows, as_json, (lambda _: print(as_csv(rows), end="")) if csv else show_usage)
