"""The DAGs as callers outside Airflow know them: their ids, their stages and their confs."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import ValidationError

from slipway.core.errors import Code, SlipwayError
from slipway.core.frozen import Frozen

DEPLOY_DAG = "deploy_submission"
TEARDOWN_DAG = "teardown_submission"
SWEEP_DAG = "sweep_submissions"
ENDPOINT_DAG = "update_endpoint"
SCALE_DAG = "scale_submission"
EVAL_DAG = "evaluate_submission"
JUDGE_DAG = "judge_arenas"
STAGES = (
    "admit",
    "preflight",
    "inspect",
    "create_buckets",
    "quantize",
    "upload_spec",
    "deploy",
    "stress_check",
    "evaluate",
    "publish",
)
"""In order."""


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


class Started(Frozen):
    """The Airflow run that carries out a request."""

    dag_id: str
    run_id: str
