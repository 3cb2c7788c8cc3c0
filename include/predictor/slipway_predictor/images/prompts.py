"""Puts a chat's images into its prompt, or leaves them out."""

import re
import sys
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from slipway.chat.images import MAX_IMAGES, Image
from slipway.chat.messages import Chat
from slipway.chat.prompts.fit import Draft
from slipway.chat.prompts.native import NativeTemplate
from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.prompts.template_calls import TemplateRefusedError
from slipway_predictor.images.decoding import refused
from slipway_predictor.images.vision import Seen, Vision


class Images(NamedTuple):
    """Of one prompt."""

    seen: Sequence[Seen]
    short_prompt: list[int]
    """With one placeholder for each, which vLLM expands itself."""
    vision: Vision


def within_limit(chat: Chat, *, sees: bool, may_shorten: bool) -> Chat:
    """Shortening drops the oldest images, but never those that the model is being asked about."""
    images, asked, most = chat.images, chat.messages[-1].images, MAX_IMAGES if sees else 0
    if len(images) <= most:
        return chat
    if may_shorten and len(asked) <= most:
        return chat.without_first_images(len(images) - most)
    if sees:
        problem = f"A request may have {MAX_IMAGES} images, and this has {len(images):,}."
        raise refused(images[most], f'{problem} Send fewer, or "truncation": "auto" to drop the oldest.')
    remedy = "Leave it out." if asked else 'Leave it out, or send "truncation": "auto" to drop those in the history.'
    raise refused((asked or images)[0], f"This model takes no images. {remedy}", "unsupported_parameter")


class WithImages:
    """A model's own template, in whose prompts each image has all of its tokens. It is for one request."""

    def __init__(self, template: NativeTemplate, vision: Vision) -> None:
        self._template, self._placeholder, self.see = template, re.escape(vision.placeholder), cache(vision.see)
        self.by_message, self.adapt = template.by_message, template.adapt
        self.render_memory, self.render_with_reply = template.render_memory, template.render_with_reply

    def render(self, draft: Draft, max_chars: int = sys.maxsize) -> MarkedText:
        prompt, images = self._template.render(draft), images_of(draft)
        spans = (found.span() for found in re.finditer(self._placeholder, prompt.text))
        places = [(start, end) for start, end in spans if not prompt[start:end].is_from_user]
        if len(places) != len(images):
            raise TemplateRefusedError(f"It has {len(places)} places for {len(images)} images.")
        pieces, done = [], 0
        for (start, end), image in zip(places, images, strict=True):
            pieces += [prompt[done:start], MarkedText.from_template(self.see(image).text)]
            done = end
        return MarkedText.join([*pieces, prompt[done:]])


def images_of(draft: Draft) -> list[Image]:
    return [image for message in draft.messages for image in message.images]
