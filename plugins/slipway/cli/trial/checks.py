"""What `admit`, `preflight` and `inspect` find, except for what needs the ledger or the cluster."""

import importlib.util

from slipway.cli.trial.process import run_for_build
from slipway.cluster.objects import arguments
from slipway.core.collection import without_garbage_collection
from slipway.core.errors import SlipwayError
from slipway.core.findings import Finding
from slipway.hub.folder_repo import is_folder
from slipway.planning.builds.sources import open_source
from slipway.planning.plan import Plan
from slipway.planning.preflight import Preflight, run_preflight
from slipway.settings import Settings
from slipway.submission.intake.validate import Validation, validate_file
from slipway.submission.model import Submission

_INSPECTOR_NEEDS = ("torch", "transformers", "accelerate", "compressed_tensors", "slipway_predictor")


def check_file(data: bytes, settings: Settings) -> Validation:
    validation = validate_file(data, settings, is_folder=is_folder)
    if validation.submission is None:
        return validation
    plan, errors, warnings = preflight(validation.submission, settings)
    if plan and missing_library():
        message = "transformers has not tried the model, which needs the extra `predictor`. A run will do that."
        warnings += (Finding(code="not_inspected", field=None, message=message),)
    elif plan:
        try:
            inspect_builds(plan, validation.submission, settings)
        except SlipwayError as error:
            plan, errors = None, (error,)
    found = tuple(map(Finding.of, errors))
    return Validation(submission=plan and plan.submission, errors=found, warnings=validation.warnings + warnings)


def missing_library() -> str | None:
    return next((name for name in _INSPECTOR_NEEDS if not importlib.util.find_spec(name)), None)


def preflight(submission: Submission, settings: Settings) -> Preflight:
    with without_garbage_collection():
        return run_preflight(submission.with_defaults(settings), settings, open_source, asked=submission)


def inspect_builds(plan: Plan, asked: Submission, settings: Settings) -> None:
    for build in plan.builds:
        options = arguments.inspector_options(plan, build.kind, settings)
        run_for_build("inspector", build, options, [build.repo], asked)
