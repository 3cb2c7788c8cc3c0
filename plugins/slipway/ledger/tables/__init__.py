"""The tables, grouped as the ledger's code is. A change to one needs a migration in `migrations/versions`."""

from slipway.ledger.tables.accounts import KeyRow, PodRow, ShareRow, TokenRow
from slipway.ledger.tables.arenas import ArenaRow, BattleRow, EntrantRow, RecordRow
from slipway.ledger.tables.base import SEARCHED, Base, BuildState, Closing, now
from slipway.ledger.tables.runs import SEARCHED_IN_RUNS, RunRow, StageRow, TryRow, WebhookRow
from slipway.ledger.tables.serving import (
    CanaryCountRow,
    CanaryRow,
    EndpointChangeRow,
    EndpointRow,
    SecretRow,
    TargetRow,
    ThumbRow,
    ThumbTotalRow,
)
from slipway.ledger.tables.submissions import BuildRow, ClaimRow, HistoryRow, ServiceRow, SubmissionRow

__all__ = [
    "SEARCHED",
    "SEARCHED_IN_RUNS",
    "ArenaRow",
    "Base",
    "BattleRow",
    "BuildRow",
    "BuildState",
    "CanaryCountRow",
    "CanaryRow",
    "ClaimRow",
    "Closing",
    "EndpointChangeRow",
    "EndpointRow",
    "EntrantRow",
    "HistoryRow",
    "KeyRow",
    "PodRow",
    "RecordRow",
    "RunRow",
    "SecretRow",
    "ServiceRow",
    "ShareRow",
    "StageRow",
    "SubmissionRow",
    "TargetRow",
    "ThumbRow",
    "ThumbTotalRow",
    "TokenRow",
    "TryRow",
    "WebhookRow",
    "now",
]
