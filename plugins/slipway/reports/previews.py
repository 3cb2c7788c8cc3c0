"""What checking a submission without a run gives."""

from pydantic import Field

from slipway.core.errors import Failure
from slipway.serving.service import Replicas
from slipway.submission.intake.validate import Validation


class Previewed(Validation):
    prompt_preview: str | None = None
    commits: dict[str, str] = Field(default_factory=dict)
    """By repo, once those have been checked."""
    replicas: Replicas | None = None
    refusal: Failure | None = None
    """Why the user may not have the endpoint, arena, team or developer that it names. It is among the errors too."""
