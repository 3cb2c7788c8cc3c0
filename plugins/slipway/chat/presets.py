"""The named sets of five templates."""

from functools import cache

from slipway.chat.formatter import DEFAULT_TEMPLATES, Formatter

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


@cache
def preset(name: str = DEFAULT_PRESET) -> Formatter:
    if name == NATIVE:
        return Formatter.of().model_copy(update={"native": True, "truncate_by_message": True})
    return Formatter.of(PRESETS[name])
