"""How a conversation becomes a prompt: five templates, or the model's own chat template."""

import operator
from collections.abc import Sequence
from typing import Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from slipway.chat.placeholders import PLACEHOLDERS, check_template
from slipway.core.frozen import Frozen

MAX_TEMPLATE_CHARS = 16_384
DEFAULT_TEMPLATES = (
    "{bot_name}'s Persona: {memory}\n####\n",
    "{prompt}\n<START>\n",
    "{bot_name}: {message}\n",
    "{user_name}: {message}\n",
    "{bot_name}:",
)


class Formatter(Frozen):
    memory_template: str = Field(max_length=MAX_TEMPLATE_CHARS, description="Opens the prompt with the bot's persona.")
    prompt_template: str = Field(max_length=MAX_TEMPLATE_CHARS, description="Follows it with the scene.")
    bot_template: str = Field(max_length=MAX_TEMPLATE_CHARS, description="One turn of the bot's.")
    user_template: str = Field(max_length=MAX_TEMPLATE_CHARS, description="One turn of the user's.")
    response_template: str = Field(max_length=MAX_TEMPLATE_CHARS, description="The cue that the model continues.")
    truncate_by_message: bool = Field(False, description="Fit a long history by dropping whole messages.")
    # A native formatter keeps the default templates, for a reward model that has no template of its own.
    native: bool = Field(False, exclude_if=operator.not_, description="What `formatter: native` is stored as.")

    @field_validator(*PLACEHOLDERS)
    @classmethod
    def _uses_only_its_placeholders(cls, template: str, info: ValidationInfo) -> str:
        return check_template(str(info.field_name), template)

    @model_validator(mode="after")
    def _native_has_no_templates(self) -> Self:
        if self.native and tuple(self.templates().values()) != DEFAULT_TEMPLATES:
            raise ValueError("native is the model's own template, so no other can be given. Keep one or the other.")
        return self

    def templates(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in PLACEHOLDERS}

    @classmethod
    def of(cls, templates: Sequence[str] = DEFAULT_TEMPLATES) -> Self:
        """From the memory, prompt, bot, user and response templates, in that order."""
        return cls.model_validate(dict(zip(PLACEHOLDERS, templates, strict=True)))
