"""The tables, grouped as the ledger's code is. A change to one needs a migration in `migrations/versions`."""

from slipway.ledger.tables.accounts import CallRow, ChargeRow, KeyRow, PodRow, StayRow, TeamMemberRow, TokenRow
from slipway.ledger.tables.arenas import ArenaRow, BattleRow, EntrantRow, RecordRow
from slipway.ledger.tables.base import SEARCHED, Base, BuildState, Closing, now
from slipway.ledger.tables.evals import EvaluationRow, ReplyRow, SuiteRow, SuiteVersionRow
from slipway.ledger.tables.pushes import PushedFileRow, PushRow
from slipway.ledger.tables.requests import RequestMinuteRow, RequestRow, TextRow
from slipway.ledger.tables.runs import SEARCHED_IN_RUNS, ApplyRow, RunRow, StageRow, TryRow, WebhookRow
from slipway.ledger.tables.serving import (
    CanaryRow,
    ConversationRow,
    EndpointChangeRow,
    EndpointRow,
    GatewayConfigRow,
    SecretRow,
    TargetRow,
    ThumbRow,
    ThumbTotalRow,
)
from slipway.ledger.tables.submissions import BuildRow, ClaimRow, HistoryRow, ServiceRow, SubmissionRow

__all__ = [
    "SEARCHED",
    "SEARCHED_IN_RUNS",
    "ApplyRow",
    "ArenaRow",
    "Base",
    "BattleRow",
    "BuildRow",
    "BuildState",
    "CallRow",
    "CanaryRow",
    "ChargeRow",
    "ClaimRow",
    "Closing",
    "ConversationRow",
    "EndpointChangeRow",
    "EndpointRow",
    "EntrantRow",
    "EvaluationRow",
    "GatewayConfigRow",
    "HistoryRow",
    "KeyRow",
    "PodRow",
    "PushRow",
    "PushedFileRow",
    "RecordRow",
    "ReplyRow",
    "RequestMinuteRow",
    "RequestRow",
    "RunRow",
    "SecretRow",
    "ServiceRow",
    "StageRow",
    "StayRow",
    "SubmissionRow",
    "SuiteRow",
    "SuiteVersionRow",
    "TargetRow",
    "TeamMemberRow",
    "TextRow",
    "ThumbRow",
    "ThumbTotalRow",
    "TokenRow",
    "TryRow",
    "WebhookRow",
    "now",
]
