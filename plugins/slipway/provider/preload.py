"""Imports what tasks use. Workers fork from a process that has loaded plugins, so each task starts seconds sooner."""

import importlib
import inspect
from contextlib import suppress

from slipway.core.errors import Failure, SlipwayError
from slipway.core.findings import Finding
from slipway.core.ticket import Ticket
from slipway.hub.hub_repo import tls_context
from slipway.ledger.tables import Base
from slipway.planning.plan import Plan
from slipway.reports.report import Report
from slipway.settings import Settings
from slipway.submission.intake.validate import Validation
from slipway.submission.model import Submission

_MODULES = (
    "slipway.provider.wiring",
    "slipway.provider.form",
    "slipway.provider.operators.service",
    "slipway.provider.operators.stress_check",
    "slipway.provider.operators.build_pods",
    "slipway.provider.steps.intake",
    "slipway.provider.steps.verdict",
    "slipway.provider.sweeper.sweep",
    # These are imported on first use.
    "kubernetes.client.api.core_v1_api",
    "sqlalchemy.dialects.postgresql.psycopg",
    "psycopg",
    "httpcore",
    "boto3.s3.transfer",
    "huggingface_hub.file_download",
)


def preload() -> None:
    for module in _MODULES:
        importlib.import_module(module)
    # Each task would otherwise do these on first use.
    Base.registry.configure()
    for model in (Failure, Finding, Plan, Report, Submission, Ticket, Validation):
        model.model_rebuild()
    tls_context()
    # The Amazon provider's hook calls this for its user agent. The first call resolves the path of every module.
    inspect.stack()
    with suppress(SlipwayError):  # A wrong setting is reported where it is used, and must not break the plugin.
        Settings.load()
