"""Parameters that several routes take."""

from typing import Annotated, Any

from fastapi import Depends, Header, Query, Request
from pydantic import AwareDatetime, BeforeValidator

from slipway.core.errors import Code
from slipway.core.report import Outcome, Status


def blank_to_none(value: Any) -> Any:
    """A form sends its empty fields too, and Postgres cannot search for NUL."""
    return (value.replace("\0", "").strip() or None) if isinstance(value, str) else value


BlankIsNone = BeforeValidator(blank_to_none)
ByStatus = Annotated[Status | None, BlankIsNone]
ByText = Annotated[str | None, BlankIsNone]
ByCode = Annotated[Code | None, BlankIsNone]
ByOutcome = Annotated[Outcome | None, BlankIsNone]
Before = Annotated[AwareDatetime | None, BlankIsNone]
Cursor = Annotated[int | None, Query(ge=0, lt=2**63)]
Limit = Annotated[int, Query(ge=1, le=200)]
IdempotencyKey = Annotated[str | None, Header(pattern=r"^[A-Za-z0-9_-]{1,64}$")]


async def _raw_body(request: Request) -> bytes:
    return await request.body()


RawBody = Annotated[bytes, Depends(_raw_body)]
