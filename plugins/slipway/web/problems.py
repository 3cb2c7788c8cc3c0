"""Which status and kind each error gets."""

import re
from collections.abc import Mapping
from typing import Any

from slipway.core.errors import Code, Owner, Problem, ProblemKind, RefusalError, SlipwayError, not_found
from slipway.core.text import printable, quote, shorten


def unknown(what: str, name: str) -> RefusalError:
    return not_found(f"{what} {quote(name)}", f"Check it against the list of {what}s.")


def status_of(error: SlipwayError) -> int:
    if isinstance(error, RefusalError):
        return error.status
    if error.code is Code.BAD_REPLIES:
        return 502
    return 422 if error.code.owner is Owner.SUBMITTER else 503


def problem_of(error: SlipwayError) -> Problem:
    kind = ProblemKind.of(status_of(error))
    return Problem(code=error.code, message=printable(error.message), remedy=error.remedy, kind=kind)


def in_plain_words(error: Mapping[str, Any]) -> str:
    """One of pydantic's errors, without its path or its pattern. It never repeats the value, which may be a token."""
    place, *path = error["loc"]
    name = shorten(next((part for part in reversed(path) if isinstance(part, str) and part != "[key]"), f"the {place}"))
    said = {
        "missing": f"Give {name} a value",
        "extra_forbidden": f"There is no field {name}",
        "string_pattern_mismatch": f"{name} is not a valid name. Use a few small letters, digits and hyphens",
        "less_than": f"{name} is too large",
        "value_error": f"{name}: {error['msg'].removeprefix('Value error, ')}",
    }.get(
        error["type"],
        re.sub("^(Input|String|Value|Dictionary|List|Tuple) should", lambda _: f"{name} should", error["msg"]),
    )
    return f"{said if name in said else f'{name}: {said}'}".rstrip(".") + "."
