"""Parameters that several routes take, and the answer to `format=csv`."""

from typing import Annotated, Any

from fastapi import Depends, Header, Query, Request, Response

from slipway.reports.lists import BlankIsNone, Filters

ByText = Annotated[str | None, BlankIsNone]
ListFilters = Annotated[Filters, Query()]
TryNumber = Annotated[int | None, Query(alias="try", ge=1, lt=2**31, description="As it was when that try ended.")]
IdempotencyKey = Annotated[str | None, Header(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
MAY_BE_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}


async def _raw_body(request: Request) -> bytes:
    return await request.body()


RawBody = Annotated[bytes, Depends(_raw_body)]


def csv_download(text: str, name: str) -> Response:
    # Without the byte order mark, Excel would misread names that are not ASCII.
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(text.encode("utf-8-sig"), media_type="text/csv", headers=headers)
