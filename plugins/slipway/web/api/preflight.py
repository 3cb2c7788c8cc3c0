"""Checks a submission without a run: its fields, and if asked its repos."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from slipway.chat.example import preview_prompt
from slipway.core.errors import Code, SlipwayError
from slipway.core.findings import Finding
from slipway.ledger.arenas import arena_queries
from slipway.ledger.submissions import admission
from slipway.provider.hooks import PlatformHook
from slipway.provider.repos import UsersRepos
from slipway.reports.previews import Previewed
from slipway.serving.service import default_replicas
from slipway.submission.intake.validate import Validation, validate_file
from slipway.submission.model import Submission
from slipway.web.threads import Slots

_MAX_JSON5_CHARS = 4096
_TIMEOUT_S = 120
_MAX_PREFLIGHTS = 16
_preflights = Slots("preflights")
# A slow Hub must not take the threads of the other routes, and a large model takes hundreds of megabytes to check.
_THREADS = ThreadPoolExecutor(2, "slipway-preflight")


def check_fields(body: bytes, platform: PlatformHook) -> Previewed:
    found = validate_file(body, platform.settings, max_json5_chars=_MAX_JSON5_CHARS)
    if found.submission and (taken := admission.why_id_is_taken(platform.ledger, found.submission, platform.settings)):
        found = Validation(errors=(Finding.of(taken),), warnings=found.warnings)
    preview = preview_prompt(found.submission.with_defaults(platform.settings).formatter) if found.submission else None
    return Previewed(**dict(found), prompt_preview=preview)


def check_names(checked: Previewed, platform: PlatformHook, user: str) -> Previewed:
    """Whether the user may use the team, endpoint and arena that the submission names."""
    if not (submission := checked.submission):
        return checked
    if refusal := admission.why_not_allowed(platform.ledger, submission, user, platform.settings):
        return checked.model_copy(
            update={"errors": (*checked.errors, Finding.of(refusal)), "refusal": refusal.at("admit")}
        )
    if submission.arena and not arena_queries.exists(platform.ledger, submission.arena):
        message = f"There is no arena {submission.arena}, so this makes one. If you meant to join one, check the name."
        warning = Finding(code="new_arena", field="arena", message=message)
        return checked.model_copy(update={"warnings": (*checked.warnings, warning)})
    return checked


async def check_repos(checked: Previewed, platform: PlatformHook, user: str) -> Previewed:
    if not (submission := checked.submission):
        return checked
    with _preflights.take(submission.model_repo, _MAX_PREFLIGHTS):
        try:
            checking = asyncio.wrap_future(_THREADS.submit(_preflight, checked, submission, platform, user))
            return await asyncio.wait_for(checking, _TIMEOUT_S)
        except TimeoutError:
            message = f"The repos were not checked within {_TIMEOUT_S} s."
            raise SlipwayError(Code.HUB_UNAVAILABLE, message, "Try again, or submit it: a run waits longer.") from None


def _preflight(checked: Previewed, submission: Submission, platform: PlatformHook, user: str) -> Previewed:
    settings = platform.settings
    checked = check_names(checked, platform, user)
    if checked.errors:  # Its suite may be one of the names that were refused.
        submission = submission.model_copy(update={"calibration": None})
    plan, errors, warnings = UsersRepos(platform, user).preflight(submission.with_defaults(settings), submission)
    found = {"errors": (*map(Finding.of, errors), *checked.errors), "warnings": checked.warnings + warnings}
    replicas = default_replicas(settings).overridden(submission.min_replicas, submission.max_replicas)
    planned = {"submission": plan and plan.submission, "commits": plan.commits if plan else {}, "replicas": replicas}
    return checked.model_copy(update=found | planned)
