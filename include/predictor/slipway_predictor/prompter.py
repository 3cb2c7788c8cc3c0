"""Turns a request's instance into a prompt for one model, in that model's format and tokens."""

from collections.abc import Mapping
from typing import NamedTuple

from slipway.chat.example import EXAMPLE_CHAT
from slipway.chat.formatter import Formatter
from slipway.chat.images import SAMPLE_IMAGE, Image
from slipway.chat.messages import Chat, Message
from slipway.chat.prompts.fit import Draft, Format, PromptTooLongError, fit_draft, fit_finished_prompt, render_whole
from slipway.chat.prompts.native import NativeTemplate
from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.prompts.rendering import FiveTemplates
from slipway.core.errors import Code, SlipwayError
from slipway.evaluation.conversations import conversations
from slipway_modeling.chat_template import ChatTemplate
from slipway_modeling.tokens import Tokens
from slipway_predictor.calls.forms import Form
from slipway_predictor.calls.reader import find_form
from slipway_predictor.images.prompts import Images, WithImages, images_of, within_limit
from slipway_predictor.images.vision import Vision
from slipway_predictor.reply_marks import ReplyMarks, find_reply_marks
from slipway_predictor.requests import Instance

_SHORTEN = 'Shorten it, or send "truncation": "auto" to drop its oldest text.'


class Prompt(NamedTuple):
    text: MarkedText
    ids: list[int]
    shortened: bool = False
    images: Images | None = None


class Prompter:
    def __init__(
        self, tokens: Tokens, formatter: Formatter, kwargs: Mapping[str, object], vision: Vision | None = None
    ) -> None:
        """A native formatter falls back on its five templates if the model has none, as most reward models do."""
        self._tokens, self.vision = tokens, vision
        self._format: Format = FiveTemplates(formatter)
        self.reply_marks = ReplyMarks()
        self.call_form: Form | None = None
        """How the model's own template writes a call of a tool."""
        if formatter.native and tokens.chat_template:
            run = ChatTemplate(tokens.chat_template, {**tokens.named, **kwargs})
            native = NativeTemplate(run, tokens.control, tokens.count_control, by_message=formatter.truncate_by_message)
            self._format, self.reply_marks = native, find_reply_marks(*native.around_reply(), tokens)
            form = find_form(native.written_call)
            if form and form.is_described_by_us and not native.shows_tools:
                native.describe_tools_with(form.spelling.example)
            self.call_form = form if form and (native.shows_tools or form.is_described_by_us) else None

    @property
    def can_continue(self) -> bool:
        return not isinstance(self._format, NativeTemplate) or self._format.can_continue

    def try_image(self, vision: Vision) -> None:
        """Raises unless the template has a place for an image, and the model has embeddings for its tokens."""
        if not isinstance(self._format, NativeTemplate):
            raise ValueError("only the model's own template has a place for images")
        chat = Chat([Message.of("user", [Image(SAMPLE_IMAGE, "image"), "What is this?"])])
        text = WithImages(self._format, vision).render(Draft.of(chat))
        if len(self._tokens.encode(text, add_opening=False)) < len(self._tokens.starts(text)) - 1:
            raise ValueError("the model has no embedding for an image's tokens")

    def try_out(self, window: int, *, is_reward: bool) -> None:
        """Raises unless the template renders ordinary conversations."""
        for chat in (EXAMPLE_CHAT, Chat.of(next(conversations(window, seed=0)))):
            if is_reward:
                self.with_replies(chat, window, ["Yes."])
            else:
                self.prompt(chat, window, may_shorten=True)
        # With room to spare, so that only the template can have left it out.
        if EXAMPLE_CHAT.messages[-1].text not in self.prompt(EXAMPLE_CHAT, 1 << 16, may_shorten=True).text.text:
            raise ValueError("it leaves the user's message out")

    def is_native(self, instance: Instance) -> bool:
        """Whether the model's own template makes its prompt."""
        return isinstance(self._format, NativeTemplate) and isinstance(instance, Chat)

    def prompt(self, instance: Instance, window: int, *, may_shorten: bool) -> Prompt:
        if isinstance(instance, Chat) and instance.images:
            chat = within_limit(instance, sees=self.vision is not None, may_shorten=may_shorten)
            prompt = (self._with_images if chat.images else self.prompt)(chat, window, may_shorten=may_shorten)
            return prompt if chat is instance else prompt._replace(shortened=True)
        whole = self._whole(instance, window)
        if whole and not whole.ids:
            raise SlipwayError(Code.INVALID_SUBMISSION, "The prompt has no tokens.", "Send some text.")
        if whole and len(whole.ids) <= window:
            return whole
        if not may_shorten:
            raise _too_long(window, whole.ids if whole else None, _SHORTEN)
        return self._shortened(instance, window)

    def with_replies(self, instance: Chat | str, window: int, replies: list[str]) -> list[MarkedText]:
        """What a reward model reads of each."""
        if isinstance(instance, str):
            prompt = fit_finished_prompt(instance, self._tokens.starts, window)
            return [prompt + MarkedText.from_user(reply) for reply in replies]
        instance = instance.without_first_images(len(instance.images))
        draft = fit_draft(instance, self._format, self._tokens.starts, window)
        return [self._format.render_with_reply(draft, reply) for reply in replies]

    def _with_images(self, chat: Chat, window: int, *, may_shorten: bool) -> Prompt:
        assert self.vision
        assert isinstance(self._format, NativeTemplate)
        tokens, form = self._tokens, WithImages(self._format, self.vision)
        draft, text = Draft.of(form.adapt(chat)), render_whole(chat, form, window)
        ids = tokens.encode(text, add_opening=False) if text else None
        if shortened := not ids or len(ids) > window:
            if not may_shorten:
                raise _too_long(window, ids, _SHORTEN)
            asked, draft = draft.messages[-1].images, fit_draft(chat, form, tokens.starts, window - tokens.reserved)
            if asked and not (draft.messages and draft.messages[-1].images):
                raise _too_long(
                    window, ids, "The last message does not fit with its images. Send fewer or smaller ones."
                )
            if len(ids := tokens.encode(form.render(draft), add_opening=False)) > window:
                raise _too_long(window, ids, "The chat template alone takes that. Raise max_input_tokens.")
        assert ids
        short = self._format.render(draft)
        images = Images(list(map(form.see, images_of(draft))), tokens.encode(short, add_opening=False), self.vision)
        return Prompt(short, ids, shortened, images if images.seen else None)

    def _whole(self, instance: Instance, window: int) -> Prompt | None:
        if isinstance(instance, list):
            return self._from_ids(instance)
        if (text := render_whole(instance, self._format, window)) is None:
            return None
        return Prompt(text, self._tokens.encode(text, add_opening=not self.is_native(instance)))

    def _shortened(self, instance: Instance, window: int) -> Prompt:
        if isinstance(instance, list):
            return self._from_ids(instance[-window:])._replace(shortened=True)
        tokens, room, is_native = self._tokens, window - self._tokens.reserved, self.is_native(instance)
        if isinstance(instance, str):
            text = fit_finished_prompt(instance, tokens.starts, room)
        else:
            text = self._format.render(fit_draft(instance, self._format, tokens.starts, room))
        if len(ids := tokens.encode(text, add_opening=not is_native)) > window and is_native:
            message = f"The chat template alone takes {len(ids)} tokens, and the prompt may have {window}."
            raise PromptTooLongError(message, "Raise max_input_tokens.")
        # This cuts something only if a long name makes the cue longer than the window.
        return Prompt(text, ids[-window:], shortened=True)

    def _from_ids(self, ids: list[int]) -> Prompt:
        if max(ids) >= self._tokens.rows:
            message = f"The prompt has the token {max(ids)}, and this model's go up to {self._tokens.rows - 1}."
            raise SlipwayError(Code.INVALID_SUBMISSION, message, "Use the model's own tokenizer, or send text.")
        return Prompt(MarkedText.from_template(self._tokens.decode(ids, continuing=False)), ids)


def _too_long(window: int, ids: list[int] | None, remedy: str) -> PromptTooLongError:
    length = f"{len(ids):,} tokens" if ids else "more"
    message = f"This model's maximum context length is {window:,} tokens of input, and the prompt has {length}."
    return PromptTooLongError(message, remedy)
