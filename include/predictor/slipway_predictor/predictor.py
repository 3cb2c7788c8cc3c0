"""One prediction: format, sample, rank. Or one text's score."""

import math
from collections.abc import Sequence

from slipway.core.protocol import MAX_SCORED_TOKENS, Candidate, Conversation, Prediction, Score
from slipway.core.stored import Spec
from slipway_predictor.engine import Call, Engine, Job
from slipway_predictor.prompting import Prompting
from slipway_predictor.released import run_job
from slipway_predictor.replies import ReplyReader, ReplyStream
from slipway_predictor.reward import RewardModel
from slipway_predictor.tokens import Tokens

_LOWEST_LOGPROB = -100.0  # Stands for NaN and infinity too, which JSON lacks.


class Predictor:
    def __init__(self, spec: Spec, tokens: Tokens, engine: Engine, reward: RewardModel | None) -> None:
        self.engine = engine
        self._spec, self._tokens, kwargs = spec, tokens, spec.chat_template_kwargs
        self._prompting = Prompting(tokens, spec.formatter, kwargs)
        self._reward = reward and (reward, Prompting(reward.tokens, spec.reward_formatter or spec.formatter, kwargs))

    def predict(self, instance: Conversation | str, call: Call | None = None) -> Prediction:
        """One candidate streams as it is written. Of several, the best is known only at the end, and comes whole."""
        call = call or Call(self._spec.generation_params)
        params = call.params.model_copy(
            update={"stopping_words": call.params.stopping_words + self._prompting.end_of_turn}
        )
        prompt, ids = self._prompting.prompt(instance, params.max_input_tokens)
        reader = ReplyReader(self._tokens, prompt.text, params.stopping_words)
        stream = ReplyStream(call.on_text or (lambda _: None))
        job = Job(ids, params, reader.is_stopped, call.seed, call.on_step)
        if call.on_text and params.candidates == 1:
            job = job._replace(on_written=lambda written: stream.grow_to(reader.certain(written)))
        outcomes = run_job(self.engine, job)
        texts = [reader.reply(outcome.sample.text) for outcome in outcomes]
        scores, reward_inputs = [outcome.sample.mean_logprob for outcome in outcomes], None
        if self._reward:
            reward, prompting = self._reward
            scores = reward.score_texts(
                reward_inputs := prompting.with_replies(instance, params.max_input_tokens, texts)
            )
        ranked = sorted(range(len(texts)), key=lambda each: (bool(texts[each].strip()), scores[each]), reverse=True)
        stream.grow_to(texts[best := ranked[0]])
        return Prediction(
            model_output=texts[best],
            model_input=prompt.text,
            reward_input=reward_inputs[best].text if reward_inputs else None,
            candidates=tuple(Candidate(text=texts[each], score=scores[each]) for each in ranked),
            input_tokens=len(ids),
            output_tokens=outcomes[best].tokens,
            finish_reason=outcomes[best].finish_reason,
            reasoning=reader.reasoning(outcomes[best].sample.text),
        )

    def rank(self, conversation: Conversation, replies: Sequence[str]) -> list[float]:
        """Scores replies from anywhere, as it would its own candidates. It needs a reward model."""
        assert self._reward
        reward, prompting = self._reward
        window, scores = self._spec.generation_params.max_input_tokens, []
        for reply in replies:  # One at a time, since only a batch of its own candidates is sure to fit the GPU.
            scores += reward.score_texts(prompting.with_replies(conversation, window, [reply]))
        return scores

    def score(self, text: str) -> Score:
        # vLLM must have room to generate one token.
        ids = self._tokens.encode(text)[: min(MAX_SCORED_TOKENS, self._spec.generation_params.window - 1)]
        logprobs = self.engine.logprobs(ids) if len(ids) > 1 else []
        return Score(
            logprobs=tuple(_LOWEST_LOGPROB if math.isnan(each) else max(each, _LOWEST_LOGPROB) for each in logprobs),
            scored_bytes=len(self._tokens.continuations(ids[:1], [ids[1:]])[0].encode()),
        )
