"""How a conversation becomes a prompt: by the model's own chat template, or by five templates or a preset of them.

The five use Python's brace syntax, with bare names only.
"""

import operator
import string
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from slipway.core.frozen import Frozen
from slipway.core.text import shorten

_NAMES = ("bot_name", "user_name")
PLACEHOLDERS = {
    "memory_template": (*_NAMES, "memory"),
    "prompt_template": (*_NAMES, "prompt"),
    "bot_template": (*_NAMES, "message"),
    "user_template": (*_NAMES, "message"),
    "response_template": _NAMES,
}
MAX_TEMPLATE_CHARS = 16_384
DEFAULT_TEMPLATES = (
    "{bot_name}'s Persona: {memory}\n####\n",
    "{prompt}\n<START>\n",
    "{bot_name}: {message}\n",
    "{user_name}: {message}\n",
    "{bot_name}:",
)
DEFAULT_PRESET = "pygmalion"
NATIVE = "native"
# Memory, prompt, bot, user and response templates. None brings a BOS: the predictor adds the model's own.
PRESETS = {
    DEFAULT_PRESET: DEFAULT_TEMPLATES,
    "chatml": (
        "<|im_start|>system\n{memory}<|im_end|>\n",
        "<|im_start|>user\n{prompt}<|im_end|>\n",
        "<|im_start|>assistant\n{bot_name}: {message}<|im_end|>\n",
        "<|im_start|>user\n{user_name}: {message}<|im_end|>\n",
        "<|im_start|>assistant\n{bot_name}:",
    ),
    "vicuna": (
        "{memory}\n\n",
        "{prompt}\n\n",
        "ASSISTANT: {bot_name}: {message}</s>\n",
        "USER: {user_name}: {message}\n",
        "ASSISTANT: {bot_name}:",
    ),
    "llama3": (
        "<|start_header_id|>system<|end_header_id|>\n\n{memory}<|eot_id|>",
        "<|start_header_id|>user<|end_header_id|>\n\n{prompt}<|eot_id|>",
        "<|start_header_id|>assistant<|end_header_id|>\n\n{bot_name}: {message}<|eot_id|>",
        "<|start_header_id|>user<|end_header_id|>\n\n{user_name}: {message}<|eot_id|>",
        "<|start_header_id|>assistant<|end_header_id|>\n\n{bot_name}:",
    ),
    "mistral": (
        "[INST] {memory}\n\n",
        "{prompt} [/INST]",
        " {bot_name}: {message}</s>",
        "[INST] {user_name}: {message} [/INST]",
        " {bot_name}:",
    ),
    "gemma": (
        "<start_of_turn>user\n{memory}\n\n",
        "{prompt}<end_of_turn>\n",
        "<start_of_turn>model\n{bot_name}: {message}<end_of_turn>\n",
        "<start_of_turn>user\n{user_name}: {message}<end_of_turn>\n",
        "<start_of_turn>model\n{bot_name}:",
    ),
}
FORMATTERS = (NATIVE, *PRESETS)


def placeholders(template: str) -> Iterator[str]:
    """What stands between each pair of braces, conversion and width included."""
    for _, name, spec, conversion in string.Formatter().parse(template):
        if name is not None:
            yield name + (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else "")


def allowed_in(field: str) -> str:
    return ", ".join(f"{{{name}}}" for name in PLACEHOLDERS[field])


def check_template(field: str, template: str) -> str:
    braces = "Write {{ or }} for a literal brace."
    try:
        unknown = [name for name in dict.fromkeys(placeholders(template)) if name not in PLACEHOLDERS[field]]
    except ValueError:
        raise ValueError(f"The template has an unmatched brace. {braces}") from None
    if unknown:
        found = ", ".join(f"{{{shorten(name, 40)}}}" for name in unknown[:5])
        raise ValueError(f"{found} cannot be used here. Only these bare names can: {allowed_in(field)}. {braces}")
    return template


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


@cache
def preset(name: str = DEFAULT_PRESET) -> Formatter:
    if name == NATIVE:
        return Formatter.of().model_copy(update={"native": True, "truncate_by_message": True})
    return Formatter.of(PRESETS[name])
