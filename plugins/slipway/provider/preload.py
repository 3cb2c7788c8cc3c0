"""Imports what tasks use. Workers fork from a process that has loaded plugins, so each task starts seconds sooner."""

import importlib
from contextlib import suppress

from slipway.core.errors import Failure, SlipwayError
from slipway.core.findings import Finding
from slipway.core.plan import Plan
from slipway.core.report import Report
from slipway.core.submission import Submission
from slipway.core.ticket import Ticket
from slipway.hub.remote import tls_context
from slipway.intake.validate import Validation
from slipway.ledger.tables import Base
from slipway.settings import Settings

_MODULES = (
    "slipway.provider.wiring",
    "slipway.provider.form",
    "slipway.provider.operators.deploy",
    "slipway.provider.operators.stress_check",
    "slipway.provider.operators.inspect",
    "slipway.provider.operators.quantize",
    "slipway.provider.steps.intake",
    "slipway.provider.steps.publishing",
    "slipway.provider.steps.storage",
    "slipway.provider.steps.sweep",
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
    with suppress(SlipwayError):  # A wrong setting is reported where it is used, and must not break the plugin.
        Settings.load()
