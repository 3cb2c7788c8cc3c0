"""Which status and kind each error gets."""

from slipway.core.errors import Code, Owner, SlipwayError
from slipway.core.problems import Problem, ProblemKind
from slipway.core.refusals import NotAllowedError, NotFoundError, WrongStateError
from slipway.core.text import printable, quote


class RefusedError(SlipwayError):
    """The request is at fault, and `status` says how."""

    def __init__(self, status: int, message: str, remedy: str) -> None:
        super().__init__(Code.INVALID_SUBMISSION, message, remedy)
        self.status = status


class BusyError(SlipwayError):
    """Too many requests are open."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.NO_CAPACITY, message, "Try again shortly.")


_STATUSES = {NotAllowedError: 403, NotFoundError: 404, WrongStateError: 409, BusyError: 429}


def not_found(what: str, name: str) -> RefusedError:
    return RefusedError(404, f"There is no {what} {quote(name)}.", f"Check it against the list of {what}s.")


def status_of(error: SlipwayError) -> int:
    if isinstance(error, RefusedError):
        return error.status
    if type(error) in _STATUSES:
        return _STATUSES[type(error)]
    if error.code is Code.BAD_REPLIES:
        return 502
    return 422 if error.code.owner is Owner.SUBMITTER else 503


def problem_of(error: SlipwayError) -> Problem:
    kind = ProblemKind.of(status_of(error))
    return Problem(code=error.code, message=printable(error.message), remedy=error.remedy, kind=kind)
