"""A typed client for Slipway, which needs neither Airflow nor torch. Its errors are all `SlipwayError`."""

from slipway.accounts.usage import Period
from slipway.chat.protocol import Conversation, Turn
from slipway.client.client import Client, Ended
from slipway.client.session import ApiError
from slipway.core.dags import Started
from slipway.core.errors import ProblemKind, SlipwayError
from slipway.reports.lists import Filters, Outcome
from slipway.reports.report import Report
from slipway.serving.kept_text import TextRule
from slipway.submission.status import Action, Status

__all__ = [
    "Action",
    "ApiError",
    "Client",
    "Conversation",
    "Ended",
    "Filters",
    "Outcome",
    "Period",
    "ProblemKind",
    "Report",
    "SlipwayError",
    "Started",
    "Status",
    "TextRule",
    "Turn",
]
