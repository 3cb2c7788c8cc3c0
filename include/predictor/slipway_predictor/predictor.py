"""One prediction: format, sample, rank. Or one text's score."""

import math
from collections.abc import Sequence
from functools import partial

from slipway.chat.messages import Chat
from slipway.chat.protocol import MAX_SCORED_TOKENS, Candidate, Prediction, Score
from slipway.storage.formats import Spec
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.engine import Call, Engine, Instance, Job
from slipway_predictor.prompting import Prompting
from slipway_predictor.replies.reply import Reply
from slipway_predictor.reward import RewardModel

_LOWEST_LOGPROB = -100.0  # Stands for NaN and infinity too, which JSON lacks.


class Predictor:
    def __init__(self, spec: Spec, tokens: Tokens, engine: Engine, reward: RewardModel | None) -> None:
        self.engine = engine
        self._spec, self._tokens, kwargs = spec, tokens, spec.chat_template_kwargs
        self._prompting = Prompting(tokens, spec.formatter, kwargs)
        self._reward = reward and (reward, Prompting(reward.tokens, spec.reward_formatter or spec.formatter, kwargs))

    def predict(self, instance: Instance, call: Call) -> Prediction:
        """One candidate streams as it is written. Of several, the best is known only at the end, and comes whole."""
        marks = self._prompting.reply_marks
        params = call.params.model_copy(update={"stopping_words": call.params.stopping_words + marks.closings})
        prompt = self._prompting.prompt(instance, params.max_input_tokens, may_shorten=call.may_shorten)
        is_native = self._prompting.is_native(instance)
        new_reply = partial(
            Reply,
            self._tokens,
            prompt.text.text,
            params.stopping_words,
            opening_mark=marks.opening if is_native else "",
            continuing=not is_native,
            on_text=call.on_text if params.candidates == 1 else None,
        )
        samples = self.engine.run(Job(prompt.ids, params, new_reply, call.seed, call.on_step))
        texts = [sample.reply.text for sample in samples]
        scores, reward_inputs = [sample.mean_logprob for sample in samples], None
        if self._reward:
            reward, prompting = self._reward
            asked = prompt.text.text if isinstance(instance, list) else instance
            scores = reward.score(reward_inputs := prompting.with_replies(asked, params.max_input_tokens, texts))
        ranked = sorted(range(len(texts)), key=lambda each: (bool(texts[each].strip()), scores[each]), reverse=True)
        reply, _, finish_reason = samples[best := ranked[0]]
        if call.on_text:
            reply.send_rest(call.on_text)
        return Prediction(
            model_output=texts[best],
            model_input=prompt.text.text,
            reward_input=reward_inputs[best].text if reward_inputs else None,
            candidates=tuple(Candidate(text=texts[each], score=scores[each]) for each in ranked),
            input_tokens=len(prompt.ids),
            output_tokens=reply.length,
            finish_reason=finish_reason,
            reasoning=reply.reasoning,
            shortened=prompt.shortened,
        )

    def rank(self, chat: Chat, replies: Sequence[str]) -> list[float]:
        """Scores replies from anywhere, as it would its own candidates. It needs a reward model."""
        assert self._reward
        reward, prompting = self._reward
        window, scores = self._spec.generation_params.max_input_tokens, []
        for reply in replies:  # One at a time, since only a batch of its own candidates is sure to fit the GPU.
            scores += reward.score(prompting.with_replies(chat, window, [reply]))
        return scores

    def score(self, text: str) -> Score:
        # vLLM must have room to generate one token.
        ids = self._tokens.encode(text)[: min(MAX_SCORED_TOKENS, self._spec.generation_params.window - 1)]
        logprobs = self.engine.logprobs(ids) if len(ids) > 1 else []
        return Score(
            logprobs=tuple(_LOWEST_LOGPROB if math.isnan(each) else max(each, _LOWEST_LOGPROB) for each in logprobs),
            scored_bytes=len(self._tokens.decode(ids[1:], continuing=True).encode()),
        )
