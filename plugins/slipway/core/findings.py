"""Errors and warnings about a submission, each tied to a field."""

from collections.abc import Sequence
from typing import Self

from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen


class Finding(Frozen):
    code: str
    field: str | None
    message: str

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message

    @classmethod
    def invalid(cls, field: str | None, message: str) -> Self:
        return cls(code=Code.INVALID_SUBMISSION, field=field, message=message)

    @classmethod
    def of(cls, error: SlipwayError) -> Self:
        return cls(code=error.code, field=error.field, message=str(error))


def refusal(errors: Sequence[Finding]) -> SlipwayError:
    """One error that carries every finding, under the code of the first."""
    return SlipwayError(
        Code(errors[0].code),
        "\n".join(map(str, errors)),
        "Correct the submission and submit it again. `slipway preflight` runs the same checks without a run.",
    )
