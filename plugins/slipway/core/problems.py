"""An error as every route gives it."""

from enum import StrEnum

from slipway.core.errors import Code
from slipway.core.frozen import Frozen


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
