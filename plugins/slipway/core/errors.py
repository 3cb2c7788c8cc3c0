"""Failure codes, whose fault each is, the exceptions that carry them, and how a route shows them."""

from enum import StrEnum
from typing import Self

from pydantic import Field, ValidationError
from pydantic_core import to_json

from slipway.core.frozen import Frozen
from slipway.core.text import printable, shorten

REPRODUCE_REMEDY = "Reproduce it with `slipway try`, and fix the repo."
MARKED_FAILED = "marked failed"
"""In the message of each failure that a person may have caused in Airflow. A report then adds who did."""
_LOG_PREFIX = "slipway-failure: "
# Kubernetes keeps the last 2,048 bytes of a failed container's log as its termination message.
_MAX_LOG_LINE_BYTES = 1900


class Owner(StrEnum):
    SUBMITTER = "submitter"
    PLATFORM = "platform"

    @property
    def exit_code(self) -> int:
        return 1 if self is Owner.SUBMITTER else 3


class Code(StrEnum):
    INVALID_SUBMISSION = "invalid_submission"
    DUPLICATE_SUBMISSION = "duplicate_submission"
    QUOTA_EXCEEDED = "quota_exceeded"
    REPO_NOT_FOUND = "repo_not_found"
    REPO_GATED = "repo_gated"
    UNSUPPORTED_WEIGHTS = "unsupported_weights"
    UNSUPPORTED_ARCHITECTURE = "unsupported_architecture"
    INCOMPLETE_REPO = "incomplete_repo"
    INCONSISTENT_REPO = "inconsistent_repo"
    TOO_LARGE = "too_large"
    BAD_WEIGHTS = "bad_weights"
    MODEL_CRASHED = "model_crashed"
    BAD_REPLIES = "bad_replies"
    TOO_SLOW = "too_slow"
    EVAL_WORSE = "eval_worse"
    CANARY_WORSE = "canary_worse"
    CANARY_INCONCLUSIVE = "canary_inconclusive"

    CLUSTER_NOT_READY = "cluster_not_ready"
    NO_CAPACITY = "no_capacity"
    IMAGE_UNAVAILABLE = "image_unavailable"
    HUB_UNAVAILABLE = "hub_unavailable"
    STORAGE_UNAVAILABLE = "storage_unavailable"
    CANCELLED = "cancelled"
    INTERNAL_ERROR = "internal_error"

    @property
    def owner(self) -> Owner:
        return Owner.PLATFORM if self in _TRANSIENT | _PERMANENT else Owner.SUBMITTER


# The platform's faults. Only the transient ones are retried.
_TRANSIENT = {Code.CLUSTER_NOT_READY, Code.HUB_UNAVAILABLE, Code.STORAGE_UNAVAILABLE, Code.INTERNAL_ERROR}
_PERMANENT = {Code.NO_CAPACITY, Code.IMAGE_UNAVAILABLE, Code.CANCELLED}


class Failure(Frozen):
    code: Code
    owner: Owner
    stage: str
    message: str
    remedy: str
    # These two carry a SlipwayError's own from a pod to Airflow. They are no part of a report.
    permanent: bool = Field(False, exclude=True)
    field: str | None = Field(None, exclude=True)

    @property
    def blame(self) -> str:
        return "nobody's fault" if self.code is Code.CANCELLED else f"the {self.owner}'s fault"

    def __str__(self) -> str:
        return printable(f"{self.code} ({self.blame}) at {self.stage}: {self.message} {self.remedy}")

    def as_log_line(self) -> str:
        """The line that a pod's program prints last when it fails. `from_log` reads it back."""
        failure = self
        while len((line := _LOG_PREFIX + to_json(dict(failure)).decode()).encode()) > _MAX_LOG_LINE_BYTES:
            longest = max(("message", "remedy"), key=lambda name: len(getattr(failure, name)))
            text = getattr(failure, longest)
            failure = failure.model_copy(update={longest: shorten(text, len(text) * 3 // 4)})
        return line

    @classmethod
    def from_log(cls, log: str) -> Self | None:
        for line in reversed(log.split("\n")):
            if line.startswith(_LOG_PREFIX):
                try:
                    return cls.model_validate_json(line.removeprefix(_LOG_PREFIX))
                except ValidationError:
                    return None
        return None


class SlipwayError(Exception):
    """Every expected error: what was found (`message`), what to do (`remedy`), and a stable `code`."""

    def __init__(
        self, code: Code, message: str, remedy: str, *, field: str | None = None, permanent: bool = False
    ) -> None:
        super().__init__(f"{message} {remedy}".rstrip())
        self.code = code
        self.message = message
        self.remedy = remedy
        self.field = field
        self.retryable = code in _TRANSIENT and not permanent

    def at(self, stage: str) -> Failure:
        return Failure(
            code=self.code,
            owner=self.code.owner,
            stage=stage,
            message=printable(self.message),
            remedy=self.remedy,
            permanent=self.code in _TRANSIENT and not self.retryable,
            field=self.field,
        )

    @staticmethod
    def of(cause: BaseException | Failure) -> "SlipwayError":
        """Converts any exception or failure. An unexpected exception is the platform's fault."""
        if isinstance(cause, SlipwayError):
            return cause
        if isinstance(cause, Failure):
            return SlipwayError(cause.code, cause.message, cause.remedy, field=cause.field, permanent=cause.permanent)
        return SlipwayError(
            Code.INTERNAL_ERROR,
            shorten(f"Unexpected {type(cause).__name__}: {cause}", 600),
            "Retry. If it happens again, give the platform team the log.",
        )


class RefusalError(SlipwayError):
    """A request that is not carried out, with the HTTP status that says why.

    `field` and `openai_code` become `param` and `code` in OpenAI's form of an error. A run reports `code`.
    """

    def __init__(
        self,
        status: int,
        message: str,
        remedy: str = "",
        field: str | None = None,
        *,
        openai_code: str | None = None,
        retry_after_s: int = 1,
    ) -> None:
        is_busy = status in (429, 503)
        super().__init__(Code.NO_CAPACITY if is_busy else Code.INVALID_SUBMISSION, message, remedy, field=field)
        self.status, self.openai_code = status, openai_code
        self.headers = {"Retry-After": str(retry_after_s)} if is_busy else {}


def not_found(what: str, remedy: str) -> RefusalError:
    return RefusalError(404, f"There is no {what}.", remedy)


class ProblemKind(StrEnum):
    INVALID = "invalid"
    LOGIN_EXPIRED = "login_expired"
    NOT_ALLOWED = "not_allowed"
    NOT_FOUND = "not_found"
    WRONG_STATE = "wrong_state"
    TOO_LARGE = "too_large"
    BUSY = "busy"
    MODEL_FAILED = "model_failed"
    SERVER_DOWN = "server_down"

    @classmethod
    def of(cls, status: int) -> "ProblemKind":
        return _BY_STATUS.get(status, cls.SERVER_DOWN if status >= 500 else cls.INVALID)


_BY_STATUS = {
    401: ProblemKind.LOGIN_EXPIRED,
    403: ProblemKind.NOT_ALLOWED,
    404: ProblemKind.NOT_FOUND,
    409: ProblemKind.WRONG_STATE,
    413: ProblemKind.TOO_LARGE,
    429: ProblemKind.BUSY,
    502: ProblemKind.MODEL_FAILED,
}


class Problem(Frozen):
    code: Code
    message: str
    remedy: str
    kind: ProblemKind = ProblemKind.INVALID
