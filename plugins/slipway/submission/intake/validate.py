"""Validates a submission offline, and reports every error at once."""

import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import ValidationError, computed_field

from slipway.chat.formatter import placeholders
from slipway.chat.template_kwargs import DEFAULT_KWARGS
from slipway.core.errors import SlipwayError
from slipway.core.findings import Finding, refusal
from slipway.core.frozen import Frozen
from slipway.core.text import printable, quote, shorten
from slipway.submission.intake.limits import MAX_BYTES, check_limits
from slipway.submission.intake.mistakes import UNUSED_KWARGS
from slipway.submission.intake.normalize import Normalizer
from slipway.submission.intake.parse import parse_file
from slipway.submission.model import Policy, Profile, Submission

_MAX_ERRORS = 50
_NAMES = ("model_repo", "model_name", "developer_uid")


class Validation(Frozen):
    submission: Submission | None = None
    errors: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return not self.errors

    def accepted(self) -> Submission:
        """The submission. Raises the refusal if there are errors."""
        if self.submission is None:
            raise refusal(self.errors)
        return self.submission


def _no_folders(_: str) -> bool:
    return False


def unwrap_conf(record: object) -> object:
    """Take the submission out of a request body for Airflow's REST API, if that is what this is."""
    if isinstance(record, dict) and "model_repo" not in record and isinstance(record.get("conf"), dict):
        return record["conf"]
    return record


def readable_names(conf: object) -> dict[str, str]:
    """The names by which a run can be found even if it is refused. None of them holds a credential."""
    given = {name: conf.get(name) for name in _NAMES} if isinstance(conf, dict) else {}
    return {
        name: printable(shorten(unicodedata.normalize("NFC", str(value).strip()), 200))
        for name, value in given.items()
        if type(value) in (str, int) and not check_limits(value) and str(value).strip()
    }


def validate_file(
    data: bytes, policy: Policy, *, is_folder: Callable[[str], bool] = _no_folders, max_json5_chars: int = MAX_BYTES
) -> Validation:
    try:
        record = parse_file(data, max_json5_chars=max_json5_chars)
    except SlipwayError as error:
        return Validation(errors=(Finding.of(error),))
    return validate(record, policy, is_folder=is_folder)


def validate(record: object, policy: Policy, *, is_folder: Callable[[str], bool] = _no_folders) -> Validation:
    """The submission comes back without the platform's defaults, which are pinned when it is admitted."""
    if problem := check_limits(record):
        return Validation(errors=(problem,))
    conf = unwrap_conf(record)
    if isinstance(conf, list) and conf and all(isinstance(each, dict) for each in conf):
        message = f"This is a list of {len(conf)} submissions. Send one, or give the file to `slipway apply`."
        return Validation(errors=(Finding.invalid(None, message),))
    if not isinstance(conf, dict):
        message = 'A submission is an object, such as {"model_repo": "owner/name"}. Check that this is the right file.'
        return Validation(errors=(Finding.invalid(None, message),))
    normalized = Normalizer(conf, is_folder)
    errors = [*normalized.errors, *_over_the_limits(normalized.fields, policy)]
    warnings = normalized.warnings
    submission = None
    try:
        submission = Submission.model_validate(normalized.fields)
    except ValidationError as error:
        errors += map(_finding, error.errors())
    errors += _conflicts(submission) if submission else ()
    if submission and submission.reward_formatter and not (submission.reward_repo or policy.default_reward_repo):
        message = "There is no reward_repo, so this is not used. Name one, or remove this."
        warnings.append(Finding(code="unused_field", field="reward_formatter", message=message))
    if submission and submission.chat_template_kwargs != DEFAULT_KWARGS:
        filled = submission.with_defaults(policy)
        warnings += [UNUSED_KWARGS] if filled.formatter and not filled.uses_native else []
    return Validation(
        submission=None if errors else submission, errors=tuple(errors[:_MAX_ERRORS]), warnings=tuple(warnings)
    )


def _conflicts(submission: Submission) -> Iterator[Finding]:
    for field, template in submission.templates().items():
        # A reward model may be shown the reply alone, by empty templates.
        is_turn = field.endswith((".bot_template", ".user_template")) and (template or field.startswith("formatter"))
        if is_turn and "message" not in placeholders(template):
            yield Finding.invalid(
                field, "The template has no {message}, so the model would not see what was said. Add it."
            )
    if submission.max_replicas and submission.max_replicas < (submission.min_replicas or 1):
        yield Finding.invalid("max_replicas", f"This is under min_replicas, {submission.min_replicas}. Raise it.")
    if submission.auto_profile and submission.profile is not Submission.model_fields["profile"].default:
        yield Finding.invalid("auto_profile", f"The profile is given as {submission.profile} too. Keep one.")
    if submission.calibration and submission.calibrate is False:
        yield Finding.invalid("calibration", "This names a suite to calibrate on, and calibrate is false. Keep one.")
    if not submission.auto_profile and submission.profile is not Profile.W4A16:
        message = f"Only w4a16 is calibrated, and the profile is {submission.profile}. Choose w4a16, or remove this."
        yield from (
            Finding.invalid(name, message) for name in ("calibrate", "calibration") if getattr(submission, name)
        )


def _over_the_limits(fields: Mapping[str, Any], policy: Policy) -> Iterator[Finding]:
    for field, value, limit in (
        *(
            (f"generation_params.{name}", fields["generation_params"].get(name), most)
            for name, most in policy.ceilings.items()
        ),
        ("max_latency_s", fields.get("max_latency_s"), policy.max_latency_s),
        ("min_replicas", fields.get("min_replicas"), policy.replica_limit),
        ("max_replicas", fields.get("max_replicas"), policy.replica_limit),
    ):
        try:
            if float(value) > limit:  # type: ignore[arg-type]
                yield Finding.invalid(field, f"{quote(value)} is over the platform's limit. Use at most {limit:g}.")
        except OverflowError:
            yield Finding.invalid(field, f"This is over the platform's limit. Use at most {limit:g}.")
        except (TypeError, ValueError):
            continue  # Not a number. Pydantic reports that.


def _finding(error: Mapping[str, Any]) -> Finding:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    if error["type"] == "missing":
        return Finding.invalid(field, "This field is required. Give the Hugging Face repo, as owner/name.")
    if error["type"] == "value_error":
        return Finding.invalid(field, str(error["ctx"]["error"]))
    expected = error["msg"].replace("valid tuple", "list").replace("Tuple", "The list").replace(" after validation", "")
    return Finding.invalid(field, f"{expected}. Found {quote(error['input'])}.")
