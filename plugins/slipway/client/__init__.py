"""A typed client for Slipway, which needs neither Airflow nor torch. Its errors are all `SlipwayError`."""

from slipway.client.client import Client, Ended
from slipway.core.errors import SlipwayError
from slipway.core.protocol import Conversation, Turn
from slipway.core.report import Action, Report, Started, Status

__all__ = ["Action", "Client", "Conversation", "Ended", "Report", "SlipwayError", "Started", "Status", "Turn"]
