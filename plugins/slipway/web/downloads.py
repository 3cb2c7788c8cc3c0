"""Answers that a browser saves as files."""

from typing import Any

from fastapi import Response

MAY_BE_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}


def csv_download(text: str, name: str) -> Response:
    # Without the byte order mark, Excel would misread names that are not ASCII.
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(text.encode("utf-8-sig"), media_type="text/csv", headers=headers)
