"""How a submission's models read and write, and what they can do besides chat. It needs no weights."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slipway.chat.formatter import NATIVE, preset
from slipway.chat.protocol import Abilities
from slipway.core.text import printable, shorten
from slipway.storage.formats import Spec
from slipway_modeling.tokens import Tokens
from slipway_predictor.grammars.shaper import Shaper
from slipway_predictor.images.vision import Vision
from slipway_predictor.prompter import Prompter
from slipway_predictor.reward import RewardModel

log = logging.getLogger(__name__)

_THREADS = 4


def find_abilities(prompter: Prompter, shaper: Shaper) -> Abilities:
    form, can_constrain = prompter.call_form, shaper.compiler is not None
    return Abilities(
        auto_tools=form is not None,
        tool_format=form.name if form else None,
        forced_tools=can_constrain,
        typed_output=can_constrain,
        continuation=prompter.can_continue,
        images=prompter.vision is not None,
    )


def load_vision(folder: Path, tokens: Tokens, variables: Mapping[str, object]) -> Vision:
    """Raises unless the processor loads, and the model's own template has a place for an image."""
    Prompter(tokens, preset(NATIVE), variables).try_image(vision := Vision(folder))
    return vision


def vision_if_usable(folder: Path, tokens: Tokens, variables: Mapping[str, object]) -> Vision | None:
    """Where a submission insists on images, the inspector has refused what fails here."""
    try:
        return load_vision(folder, tokens, variables)
    except Exception as error:
        log.warning("The model takes no images: %s: %s", type(error).__name__, shorten(printable(str(error)), 300))
        return None


class Formats:
    """It takes a second or two to make, and holds the processes that run templates and schemas, with their threads."""

    def __init__(self, spec: Spec, tokens: Tokens, reward: RewardModel | None, vision: Vision | None = None) -> None:
        self.tokens, kwargs = tokens, spec.chat_template_kwargs
        self.prompter = Prompter(tokens, spec.formatter, kwargs, vision)
        self.shaper = Shaper(tokens, self.prompter.call_form)
        self.reward = reward and (reward, Prompter(reward.tokens, spec.reward_formatter or spec.formatter, kwargs))
        self.threads = ThreadPoolExecutor(_THREADS, "prompt")
        self.abilities = find_abilities(self.prompter, self.shaper)
