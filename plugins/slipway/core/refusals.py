"""Requests that cannot be carried out. A run reports each as `invalid_submission`, and a route tells them apart."""

from slipway.core.errors import Code, SlipwayError


class NotFoundError(SlipwayError):
    def __init__(self, what: str, remedy: str) -> None:
        super().__init__(Code.INVALID_SUBMISSION, f"There is no {what}.", remedy)


class WrongStateError(SlipwayError):
    """The request is sound, but not for things as they are now."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(Code.INVALID_SUBMISSION, message, remedy)


class NotAllowedError(SlipwayError):
    def __init__(self, message: str, remedy: str, field: str | None = None) -> None:
        super().__init__(Code.INVALID_SUBMISSION, message, remedy, field=field)


def not_yours(what: str, submitter: str | None, field: str | None = None) -> NotAllowedError:
    whose = f"{what} belongs to {submitter}" if submitter else f"{what} has no known submitter"
    return NotAllowedError(
        f"{whose}, so you may not change it.", "Ask its submitter, or one of Slipway's admins.", field
    )
