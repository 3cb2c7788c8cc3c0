"""Families' published templates as predictors in this process, whose model writes what it is told to."""

import asyncio
import json
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

import transformers

from slipway_modeling.tokens import Tokens, any_of
from slipway_predictor.http.openai.chat import ChatRequest
from tests.support.predicting import Writing, predictor_with, spec_of
from tests.support.templates import save_with_template

SPEC = spec_of("native", temperature=0, stopping_words=(), max_input_tokens=16_384, max_output_tokens=200)
QUESTION = {"role": "user", "content": "Rain?"}
FORMS = {
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "llama3_1": "llama3",
    "mistral_medium_3_5": "mistral",
    "gemma4": "gemma",
    "qwen3_coder": "qwen_xml",
    "qwen3_coder_v2": "qwen_xml",
    "qwen3_6": "qwen_xml",
    "glm4moe": "glm",
    "glm4_7": "glm",
    "lfm2_2_5": "pythonic",
    "lfm2_2_5_v4": "pythonic",
    "gptoss": "harmony",
    "deepseekv3": "deepseek_v3",
    "deepseekv3_v6": "deepseek_v31",
    "deepseekv4_1_flash": "deepseek_dsml",
}


def function(parameters, **more):
    described = {"name": "weather", "description": "Gets it.", "parameters": parameters}
    return {"type": "function", "function": described | more}


def calling(*arguments, as_text=False):
    """OpenAI has arguments as text, and transformers as an object."""
    texts = (json.dumps(each, ensure_ascii=False) if as_text else each for each in arguments)
    functions = ({"name": "weather", "arguments": each} for each in texts)
    calls = [{"id": f"abcdefgh{place}", "type": "function", "function": each} for place, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def asked(spec=SPEC, **body):
    [ask] = ChatRequest.model_validate({"model": "chat", "messages": [QUESTION]} | body).asks(spec)
    return ask


class Replied(NamedTuple):
    answer: object
    deltas: list

    @property
    def arguments(self):
        return [json.loads(call.arguments) for call in self.answer.calls]

    @property
    def streamed_text(self):
        return "".join(delta.text for delta in self.deltas)

    @property
    def streamed_calls(self):
        pieces = [piece for delta in self.deltas for piece in delta.calls]
        return ["".join(piece.arguments for piece in same) for _, same in groupby(pieces, lambda piece: piece.place)]


class Family:
    def __init__(self, folder, template):
        self.folder = save_with_template(folder, template)
        self.tokens, self.stock = Tokens(folder), transformers.TokenizersBackend.from_pretrained(folder)
        self.predictor = predictor_with(SPEC, self.tokens, None, None)
        self.form = self.predictor.formats.prompter.call_form
        is_open = self.stock.decode(self.ids()).rstrip().endswith("<think>")
        self._closing_of_reasoning = self.stock.encode("</think>" * is_open, add_special_tokens=False)

    def ids(self, **body):
        self.predictor.engine = Writing(self.tokens, "")
        asyncio.run(self.predictor.predict(*asked(**body)))
        return self.predictor.engine.prompts[0]

    def expected(self, messages, **options):
        options = {"add_generation_prompt": True, "enable_thinking": False} | options
        return self.stock.apply_chat_template(messages, **options)["input_ids"]

    def written(self, *arguments):
        """What its template writes for these calls, without what ends the turn."""
        if self.form.name == "llama3" and len(arguments) > 1:  # Its template has one, and its models join more.
            return "; ".join(map(self.written, arguments))

        def after_question(turn):
            chat, tools = [QUESTION, turn], [function({"type": "object", "properties": {}})]
            return self.stock.apply_chat_template(chat, tools=tools, tokenize=False).partition("Rain?")[2]

        text = after_question(calling(*arguments, as_text=self.form.name.startswith("deepseek_v3")))
        openings = self.form.first_openings or self.form.openings
        text = text[any_of(openings).search(text).start() - self.form.has_channels :]
        plain = after_question({"role": "assistant", "content": "Yes"}).partition("Yes")[2]
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(reversed(text), reversed(plain), strict=False))
        ending = next(filter(text.endswith, self.form.closings), None) or list(shared)
        return (text if self.form.name == "glm" else text[: len(text) - len(ending)]).rstrip()

    def reply(self, text, cuts=(), *, is_cut_off=False, **body):
        """If the model writes this text, with its tokens split at these places."""
        whole = [range(found.start() + 1, found.end()) for found in any_of(self.tokens.special).finditer(text)]
        cuts = sorted(cut for cut in cuts if cut < len(text) and not any(cut in each for each in whole))
        parts = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]) if start < end)
        ids = [token for part in parts for token in self.stock.encode(part, add_special_tokens=False)]
        ids = self._closing_of_reasoning + ids
        self.predictor.engine = Writing(self.tokens, ids if is_cut_off else [*ids, 1])
        (chat, call), deltas = asked(**body), []
        return Replied(asyncio.run(self.predictor.predict(chat, call._replace(on_delta=deltas.append))), deltas)
