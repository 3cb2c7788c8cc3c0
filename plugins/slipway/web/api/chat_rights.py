"""Who may chat with a submission: its submitter, the admins, and whoever can read its repos."""

import time
from functools import lru_cache

from slipway.core.errors import Owner, SlipwayError
from slipway.core.refusals import NotAllowedError
from slipway.ledger.tables import SubmissionRow
from slipway.provider.hooks import PlatformHook
from slipway.provider.repos import UsersRepos

_RIGHTS_HOLD_S = 30


def require_may_chat(platform: PlatformHook, row: SubmissionRow, user: str) -> None:
    if row.plan and user not in (row.submitted_by, *platform.settings.admins):
        repos = tuple(row.plan.commits) if row.plan.restricted_repos is None else row.plan.restricted_repos
        if repos and not _may_read(user, repos, int(time.monotonic() // _RIGHTS_HOLD_S)):
            remedy = "Set a token that can, with `slipway hub-token set`, or ask its owner for a key."
            raise NotAllowedError(f"{row.id} is made from a repo that you cannot read.", remedy)


@lru_cache(1024)
def _may_read(user: str, repos: tuple[str, ...], _period: int) -> bool:
    try:
        UsersRepos(PlatformHook(), user).require_readable(repos)
    except SlipwayError as error:
        if error.code.owner is Owner.PLATFORM:
            raise
        return False
    return True
