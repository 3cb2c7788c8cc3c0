"""Parameters that several routes take."""

from typing import Annotated

from fastapi import Depends, Header, Query, Request

from slipway.reports.lists import BlankIsNone, Filters

ByText = Annotated[str | None, BlankIsNone]
ListFilters = Annotated[Filters, Query()]
TryNumber = Annotated[int | None, Query(alias="try", ge=1, lt=2**31, description="As it was when that try ended.")]
IdempotencyKey = Annotated[str | None, Header(pattern=r"^[A-Za-z0-9_-]{1,64}$")]


async def _raw_body(request: Request) -> bytes:
    return await request.body()


RawBody = Annotated[bytes, Depends(_raw_body)]
