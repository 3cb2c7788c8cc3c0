"""What the inspector needs to try a native template."""

import base64
from typing import Literal, Self

from slipway.chat.template_kwargs import TemplateKwargs
from slipway.core.frozen import Frozen
from slipway.submission.model import Kind, Submission


class TemplateCheck(Frozen):
    variables: TemplateKwargs
    max_input_tokens: int
    images: Literal["wanted", "required"] | None = None

    @classmethod
    def of(cls, submission: Submission, kind: Kind, *, images: bool = False) -> Self | None:
        formatter = submission.reward_formatter if kind == "reward" else submission.formatter
        if not (formatter and formatter.native):
            return None
        return cls(
            variables=submission.chat_template_kwargs,
            max_input_tokens=submission.generation_params.max_input_tokens,
            images=None if not images or kind != "model" else "required" if submission.images else "wanted",
        )

    def as_argument(self) -> str:
        """In base64, so that nothing that reads a manifest can take the submitter's text for its own syntax."""
        return base64.urlsafe_b64encode(self.model_dump_json().encode()).decode()

    @classmethod
    def from_argument(cls, argument: str) -> Self:
        return cls.model_validate_json(base64.urlsafe_b64decode(argument))
