"""What checking a submission without a run gives."""

from pydantic import Field

from slipway.serving.replicas import Replicas
from slipway.submission.intake.validate import Validation


class Previewed(Validation):
    prompt_preview: str | None = None
    commits: dict[str, str] = Field(default_factory=dict)
    """By repo, once those have been checked."""
    replicas: Replicas | None = None
