"""A typed client for Slipway, which needs neither Airflow nor torch. Its errors are all `SlipwayError`."""

from slipway.client.client import Client, Ended
from slipway.client.session import ApiError
from slipway.core.errors import SlipwayError
from slipway.core.problems import ProblemKind
from slipway.core.protocol import Conversation, Turn
from slipway.core.report import Action, Filters, Outcome, Report, Started, Status
from slipway.core.usage import Period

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
    "Turn",
]
