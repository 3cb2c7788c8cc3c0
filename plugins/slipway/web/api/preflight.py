"""Checks a submission without a run: its fields, and if asked its repos."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from slipway.chat.example import preview_prompt
from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import Finding
from slipway.planning.preflight import run_preflight
from slipway.provider.hooks import PlatformHook
from slipway.submission.intake.validate import Validation, validate_file
from slipway.submission.model import Submission
from slipway.web.slots import Slots

_MAX_JSON5_CHARS = 4096
_TIMEOUT_S = 120
_MAX_PREFLIGHTS = 16
_preflights = Slots("preflights")
# A slow Hub must not take the threads of the other routes, and a large model takes hundreds of megabytes to check.
_THREADS = ThreadPoolExecutor(2, "slipway-preflight")


class Previewed(Validation):
    prompt_preview: str | None = None


def check_fields(body: bytes, platform: PlatformHook) -> Previewed:
    found = validate_file(body, platform.settings, max_json5_chars=_MAX_JSON5_CHARS)
    preview = preview_prompt(found.submission.with_defaults(platform.settings).formatter) if found.submission else None
    return Previewed(**dict(found), prompt_preview=preview)


async def check_repos(checked: Previewed, platform: PlatformHook) -> Previewed:
    if not (submission := checked.submission):
        return checked
    with _preflights.take(submission.model_repo, _MAX_PREFLIGHTS):
        try:
            checking = asyncio.wrap_future(_THREADS.submit(_preflight, checked, submission, platform))
            return await asyncio.wait_for(checking, _TIMEOUT_S)
        except TimeoutError:
            message = f"The repos were not checked within {_TIMEOUT_S} s."
            raise SlipwayError(Code.HUB_UNAVAILABLE, message, "Try again, or submit it: a run waits longer.") from None


def _preflight(checked: Previewed, submission: Submission, platform: PlatformHook) -> Previewed:
    settings = platform.settings
    plan, errors, warnings = run_preflight(
        submission.with_defaults(settings), settings, platform.open_repo, asked=submission
    )
    found = {"errors": tuple(map(Finding.of, errors)), "warnings": checked.warnings + warnings}
    return checked.model_copy(update={"submission": plan and plan.submission, **found})
