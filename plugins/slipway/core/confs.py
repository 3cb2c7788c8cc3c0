"""Reads the conf of a DAG that acts on a submission or an endpoint."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import ValidationError

from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen


class Conf(Frozen):
    # A misspelt keep_builds must not delete the builds.
    model_config = Frozen.model_config | {"extra": "forbid"}
    problem: ClassVar[str]
    remedy: ClassVar[str]

    @classmethod
    def read(cls, conf: Mapping[str, Any]) -> Self:
        """A form sends its empty fields too."""
        stripped = {key: value.strip() or None if isinstance(value, str) else value for key, value in conf.items()}
        given = {key: value for key, value in stripped.items() if value is not None or key not in cls.model_fields}
        try:
            return cls.model_validate(given)
        except ValidationError:
            raise SlipwayError(Code.INVALID_SUBMISSION, cls.problem, cls.remedy) from None

    def as_conf(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)
