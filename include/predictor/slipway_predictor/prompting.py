"""Turns a request's instance into a prompt for one model, in that model's format and tokens."""

from collections.abc import Mapping

from slipway.core.errors import Code, SlipwayError
from slipway.core.formatter import Formatter
from slipway.core.protocol import Conversation
from slipway.prompts.draft import Format
from slipway.prompts.fit import fit_draft, fit_finished_prompt
from slipway.prompts.native import NativeTemplate
from slipway.prompts.pieces import MarkedText
from slipway.prompts.rendering import FiveTemplates
from slipway_predictor.chat_template import ChatTemplate
from slipway_predictor.tokens import Tokens


class Prompting:
    def __init__(self, tokens: Tokens, formatter: Formatter, kwargs: Mapping[str, object]) -> None:
        """A native formatter falls back on its five templates if the model has none, as most reward models do."""
        self._tokens = tokens
        self._format: Format = FiveTemplates(formatter)
        self.end_of_turn: tuple[str, ...] = ()
        """The token that closes a reply in a native template. Configs do not always list it as an end."""
        if formatter.native and tokens.chat_template:
            run = ChatTemplate(tokens.chat_template, {**tokens.named, **kwargs})
            self._format = native = NativeTemplate(run, tokens.control, by_message=formatter.truncate_by_message)
            self.end_of_turn = tokens.special_in(native.end_of_turn())[:1]

    def prompt(self, instance: Conversation | str, window: int) -> tuple[MarkedText, list[int]]:
        tokens, room = self._tokens, window - self._tokens.reserved
        if isinstance(instance, str):
            text = fit_finished_prompt(instance, tokens.starts, room)
        else:
            text = self._format.render(fit_draft(instance, self._format, tokens.starts, room))
        is_native = isinstance(self._format, NativeTemplate) and not isinstance(instance, str)
        if len(ids := tokens.encode(text, add_opening=not is_native)) > window and is_native:
            message = f"The chat template alone takes {len(ids)} tokens, and the prompt may have {window}."
            raise SlipwayError(
                Code.INVALID_SUBMISSION, message, "Raise max_input_tokens.", field="generation_params.max_input_tokens"
            )
        # This cuts something only if a long name makes the cue longer than the window.
        return text, ids[-window:]

    def with_replies(self, instance: Conversation | str, window: int, replies: list[str]) -> list[MarkedText]:
        """What a reward model reads of each."""
        if isinstance(instance, str):
            prompt = fit_finished_prompt(instance, self._tokens.starts, window)
            return [prompt + MarkedText.from_user(reply) for reply in replies]
        draft = fit_draft(instance, self._format, self._tokens.starts, window)
        return [self._format.render_with_reply(draft, reply) for reply in replies]
