"""One prediction: format, sample, rank. Or one text's score."""

import math

from slipway.core.protocol import MAX_SCORED_TOKENS, Candidate, Conversation, Prediction, Score
from slipway.core.stored import Spec
from slipway.prompts.fit import fit_prompt
from slipway_predictor.engine import Engine
from slipway_predictor.reward import RewardModel
from slipway_predictor.tokens import Tokens

_LOWEST_LOGPROB = -100.0  # Stands for NaN and infinity too, which JSON lacks.


class Predictor:
    def __init__(self, spec: Spec, tokens: Tokens, engine: Engine, reward: RewardModel | None) -> None:
        self.engine = engine
        self._spec, self._tokens, self._reward = spec, tokens, reward

    def predict(self, instance: Conversation | str) -> Prediction:
        spec, tokens, params = self._spec, self._tokens, self._spec.generation_params
        prompt = fit_prompt(instance, spec.formatter, tokens.starts, params.max_input_tokens - tokens.reserved)
        # This cuts something only if the cue alone is longer than the window.
        samples = self.engine.generate(tokens.encode(prompt)[-params.max_input_tokens :])
        texts = [tokens.finish(sample.text, params.stopping_words) for sample in samples]
        scores, reward_prompt = [sample.mean_logprob for sample in samples], None
        if reward := self._reward:
            formatter = spec.reward_formatter or spec.formatter
            reward_prompt = fit_prompt(instance, formatter, reward.tokens.starts, params.max_input_tokens).text
            scores = reward.score(reward_prompt, texts)
        candidates = [Candidate(text=text, score=score) for text, score in zip(texts, scores, strict=True)]
        candidates.sort(key=lambda candidate: (bool(candidate.text.strip()), candidate.score), reverse=True)
        best = candidates[0].text
        return Prediction(
            model_output=best,
            model_input=prompt.text,
            reward_input=None if reward_prompt is None else reward_prompt + best,
            candidates=tuple(candidates),
        )

    def score(self, text: str) -> Score:
        # vLLM must have room to generate one token.
        ids = self._tokens.encode(text)[: min(MAX_SCORED_TOKENS, self._spec.generation_params.window - 1)]
        logprobs = self.engine.logprobs(ids) if len(ids) > 1 else []
        return Score(
            logprobs=tuple(_LOWEST_LOGPROB if math.isnan(each) else max(each, _LOWEST_LOGPROB) for each in logprobs),
            scored_bytes=len(self._tokens.continuations(ids[:1], [ids[1:]])[0].encode()),
        )
