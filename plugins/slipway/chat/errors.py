"""The body of an error, in each protocol."""

from typing import Any


def openai_error(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_body(path: str, status: int, message: str, param: str | None, code: str | None) -> dict[str, Any]:
    return (
        {"error": message}
        if "/v1/models/" in path and "/openai/" not in path
        else openai_error(status, message, param, code)
    )
