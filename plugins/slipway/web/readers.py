"""Who may see a model's text, and chat with it: its owner, the admins, and whoever can read its repos."""

import time
from contextlib import suppress
from functools import lru_cache

from slipway.core.errors import Owner, RefusalError, SlipwayError
from slipway.ledger.accounts.teams import read_rights
from slipway.ledger.submissions import submission_queries
from slipway.ledger.tables import SubmissionRow
from slipway.provider.hooks import PlatformHook
from slipway.provider.repos import UsersRepos
from slipway.reports.report import Report

_RIGHTS_HOLD_S = 30


def require_may_read(platform: PlatformHook, row: SubmissionRow, user: str) -> None:
    repos = row.plan.restricted_repos if row.plan else ()
    if not repos or read_rights(platform.ledger, user, platform.settings).owns(row.owner):
        return
    if not _can_read(user, repos, int(time.monotonic() // _RIGHTS_HOLD_S)):
        remedy = "Set a token that can, with `slipway hub-token set`, or ask its owner for a key."
        raise RefusalError(403, f"{row.id} is made from a repo that you cannot read.", remedy)


def require_may_chat(platform: PlatformHook, row: SubmissionRow, user: str) -> None:
    require_may_read(platform, row, user)
    if row.may_sleep and not read_rights(platform.ledger, user, platform.settings).may_manage(row.owner):
        message = f"{row.id} sleeps when idle, so your chat would keep it awake at its owner's cost."
        raise RefusalError(403, message, "Ask its owner for a key.")


def as_seen_by(platform: PlatformHook, report: Report, user: str) -> Report:
    """If the Hub cannot say whether the user can read the repo, the text is withheld."""
    with suppress(SlipwayError):
        if row := submission_queries.submission_row(platform.ledger, report.submission_id or ""):
            require_may_read(platform, row, user)
        return report
    return report.without_text()


@lru_cache(1024)
def _can_read(user: str, repos: tuple[str, ...], _period: int) -> bool:
    try:
        UsersRepos(PlatformHook(), user).require_readable(repos)
    except SlipwayError as error:
        if error.code.owner is Owner.PLATFORM:
            raise
        return False
    return True
