"""One prediction: format, sample, rank. Or one text's score."""

import asyncio
import math
from collections.abc import Sequence

from slipway.chat.messages import Chat, is_json
from slipway.chat.prompts.fit import PromptTooLongError
from slipway.chat.prompts.pieces import MarkedText
from slipway.chat.protocol import MAX_SCORED_TOKENS, Candidate, Score
from slipway.core.errors import RefusalError
from slipway.storage.formats import Spec
from slipway_predictor.engines.engine import Engine, Job, Sample
from slipway_predictor.formats import Formats
from slipway_predictor.grammars.shaper import Shape
from slipway_predictor.prompter import Prompt
from slipway_predictor.reply import Reply, Said, Stops, spelt
from slipway_predictor.requests import MAX_ECHOED_TOKENS, Answer, Call, Delta, Instance, TokenLogprob, Wanted

_LOWEST_LOGPROB = -100.0  # Stands for NaN and infinity too, which JSON lacks.


class Predictor:
    def __init__(self, spec: Spec, formats: Formats, engine: Engine) -> None:
        self._spec, self.formats, self.engine, self.abilities = spec, formats, engine, formats.abilities
        self._tokens, self._prompter, self._shaper = formats.tokens, formats.prompter, formats.shaper
        self._reward = formats.reward

    def try_templates(self) -> None:
        """Raises what a template does, as the inspector would."""
        window = self._spec.generation_params.max_input_tokens
        if self._spec.formatter.native:
            self._prompter.try_out(window, is_reward=False)
        if self._reward and (self._spec.reward_formatter or self._spec.formatter).native:
            self._reward[1].try_out(window, is_reward=True)

    async def predict(self, instance: Instance, call: Call) -> Answer:
        """One candidate streams as it is written. Of several, the best is known only at the end, and comes whole."""
        self._check(instance, call)
        vision = self._prompter.vision
        threads = vision.threads if vision and isinstance(instance, Chat) and instance.images else self.formats.threads
        prompt, shape, typed = await asyncio.wrap_future(threads.submit(self._prepare, instance, call))
        echoed = await self._prompt_logprobs(prompt.ids, call) if call.scores_prompt else []
        if call.echo and call.on_delta:
            call.on_delta(Delta(prompt.text.text, logprobs=echoed))
        answer = Answer(
            model_output="",
            model_input=prompt.text.text,
            reward_input=None,
            candidates=(),
            input_tokens=len(prompt.ids),
            output_tokens=0,
            finish_reason="length",
            shortened=prompt.shortened,
            logprobs=echoed,
        )
        if not call.params.max_output_tokens:
            return answer
        if typed:
            # A model that must choose between a call and JSON keeps calling, since it meant to answer in words.
            # So it first chooses freely, and is held to the schema only if it calls nothing.
            chosen = await self._samples(self._job(instance, prompt, call, shape, only_if_calling=True), shape)
            if calling := [sample for sample in chosen if sample.reply.said.calls]:
                return await self._with_best(answer, calling, instance, call)
            if call.on_delta and len(chosen) == 1 and chosen[0].reply.has_begun_call:  # The stream cannot start over.
                return await self._with_best(answer, [chosen[0]._replace(finish_reason="length")], instance, call)
            shape = typed
        samples = await self._samples(self._job(instance, prompt, call, shape), shape)
        return await self._with_best(answer, samples, instance, call)

    async def _samples(self, job: Job, shape: Shape) -> list[Sample]:
        """Those that fit their schema, if any do."""
        samples = await self.engine.run(job)
        if shape.has_checks:
            samples = [await self._checked(sample, shape) for sample in samples]
        if shape.is_free:
            return [each for each in samples if not each.schema_error] or samples
        return list(filter(_is_valid, samples)) or [each._replace(finish_reason="length") for each in samples]

    async def _checked(self, sample: Sample, shape: Shape) -> Sample:
        said = sample.reply.said
        text, calls = said.text, [call for call in said.calls if is_json(call.arguments)]  # Not one that was cut off.
        if not (calls or (shape.check and sample.finish_reason == "stop")):
            return sample
        if error := await asyncio.wrap_future(self.formats.threads.submit(self._shaper.breach, shape, text, calls)):
            sample.reply.refuse_calls()
        return sample._replace(schema_error=error)

    async def rank(self, chat: Chat, replies: Sequence[str]) -> list[float]:
        """Scores replies from anywhere, as it would its own candidates. It needs a reward model."""
        window = self._spec.generation_params.max_input_tokens
        # One at a time, since only a batch of its own candidates is sure to fit the GPU.
        return [(await self._rewards(chat, window, [reply]))[0][0] for reply in replies]

    async def score(self, text: str) -> Score:
        # vLLM must have room to generate one token.
        ids = self._tokens.encode(text)[: min(MAX_SCORED_TOKENS, self._spec.generation_params.window - 1)]
        logprobs = [each.logprob for each in await self.engine.logprobs(ids, 0)] if len(ids) > 1 else []
        return Score(
            logprobs=tuple(_LOWEST_LOGPROB if math.isnan(each) else max(each, _LOWEST_LOGPROB) for each in logprobs),
            scored_bytes=len(self._tokens.decode(ids[1:], continuing=True).encode()),
        )

    def _check(self, instance: Instance, call: Call) -> None:
        if (highest := max(call.steering.logit_bias, default=0)) >= self._tokens.rows:
            message = f"logit_bias has the token {highest}, and this model's go up to {self._tokens.rows - 1}."
            raise RefusalError(400, f"{message} Use the model's own tokenizer.", field="logit_bias")
        if isinstance(instance, Chat) and instance.continues and not self.abilities.continuation:
            message = "This model's template cannot continue a message. Leave continue_final_message out."
            raise RefusalError(400, message, field="continue_final_message", openai_code="unsupported_parameter")

    def _prepare(self, instance: Instance, call: Call) -> tuple[Prompt, Shape, Shape | None]:
        """The second shape is for a model that turns out to call no tool."""
        prompt = self._prompter.prompt(instance, call.params.max_input_tokens, may_shorten=call.may_shorten)
        shape, wanted = self._shape(call.wanted, prompt), call.wanted
        return prompt, shape, self._shape(wanted._replace(tools=()), prompt) if wanted.calls_or_schema else None

    def _shape(self, wanted: Wanted, prompt: Prompt) -> Shape:
        return self._shaper.shape(wanted, prompt.text.text, self._prompter.reply_marks.closings)

    async def _prompt_logprobs(self, ids: list[int], call: Call) -> list[TokenLogprob]:
        if len(ids) > MAX_ECHOED_TOKENS:
            message = (
                f"With echo and logprobs a prompt may have {MAX_ECHOED_TOKENS:,} tokens, and this has {len(ids):,}."
            )
            raise PromptTooLongError(message, "Score it in parts.")
        scores = await self.engine.logprobs(ids, call.steering.top_logprobs or 0) if len(ids) > 1 else []
        return [spelt(self._tokens, token, scored) for token, scored in zip(ids, [None, *scores], strict=True)]

    def _job(
        self, instance: Instance, prompt: Prompt, call: Call, shape: Shape, *, only_if_calling: bool = False
    ) -> Job:
        stops, is_native = self._stops(call, shape), self._prompter.is_native(instance)
        is_new_turn = is_native and not (isinstance(instance, Chat) and instance.continues)
        replies: list[Reply] = []

        def new_reply() -> Reply:
            reply = Reply(
                self._tokens,
                prompt.text.text,
                stops,
                opening_mark=self._prompter.reply_marks.opening if is_new_turn else "",
                continuing=not is_new_turn,
                calls=shape.calls,
                on_delta=call.on_delta if call.params.candidates == 1 else None,
                only_if_calling=only_if_calling,
            )
            replies.append(reply)
            return reply

        def on_step() -> None:
            call.on_step(len(prompt.ids), max([reply.length for reply in replies]))

        params = call.params.model_copy(update={"stopping_words": stops.words + stops.closings})
        end_ids = {*stops.end_ids, *self._tokens.special_ids(stops.closings)}
        ranks_by_them = params.candidates > 1 and not (self._reward and call.is_ranked)
        return Job(
            prompt=prompt.ids,
            params=params,
            new_reply=new_reply,
            seed=call.seed,
            on_step=on_step,
            steering=call.steering,
            grammar=shape.grammar,
            end_ids=end_ids,
            needs_logprobs=ranks_by_them or call.shows_scores or call.steering.top_logprobs is not None,
            turn=call.turn,
            images=prompt.images,
        )

    def _stops(self, call: Call, shape: Shape) -> Stops:
        words, least = call.params.stopping_words, call.steering.min_tokens
        closings = self._prompter.reply_marks.closings + (shape.calls.form.closings if shape.calls else ())
        if call.steering.ignore_eos:
            return Stops(words=words, min_tokens=least)
        if not shape.is_free:  # Only tokens may end it, since any text could be inside one of its strings.
            return Stops(self._tokens.end_ids | self._tokens.special_ids(closings))
        return Stops(self._tokens.end_ids, words, closings, least)

    async def _with_best(self, answer: Answer, samples: list[Sample], instance: Instance, call: Call) -> Answer:
        texts = [_as_text(sample.reply.said) for sample in samples]
        scores, reward_inputs = [sample.mean_logprob for sample in samples], None
        if self._reward and call.is_ranked and (len(samples) > 1 or call.shows_scores):
            asked = answer.model_input if isinstance(instance, list) else instance
            scores, reward_inputs = await self._rewards(asked, call.params.max_input_tokens, texts)
        ranked = sorted(range(len(texts)), key=lambda each: (bool(texts[each].strip()), scores[each]), reverse=True)
        reply, mean_logprob, finish_reason, schema_error = samples[best := ranked[0]]
        if call.on_delta:
            reply.send_rest(call.on_delta)
        found = {
            "model_output": reply.said.text,
            "reward_input": reward_inputs[best].text if reward_inputs else None,
            "candidates": tuple(Candidate(text=texts[each], score=scores[each]) for each in ranked),
            "output_tokens": reply.length,
            "finish_reason": finish_reason,
            "mean_logprob": max(_LOWEST_LOGPROB, mean_logprob),
            "reasoning": reply.said.reasoning,
            "reasoning_tokens": reply.reasoning_length,
            "schema_error": schema_error,
            "calls": reply.said.calls,
            "logprobs": [*answer.logprobs, *reply.logprobs],
        }
        return answer.model_copy(update=found)

    async def _rewards(
        self, asked: Chat | str, window: int, replies: list[str]
    ) -> tuple[list[float], list[MarkedText]]:
        """With what the reward model read of each."""
        assert self._reward
        reward, prompter = self._reward
        inputs = await asyncio.wrap_future(self.formats.threads.submit(prompter.with_replies, asked, window, replies))
        return await asyncio.wrap_future(reward.thread.submit(reward.score, inputs)), inputs


def _as_text(said: Said) -> str:
    return "\n".join(filter(None, [said.text, *(call.as_text() for call in said.calls)]))


def _is_valid(sample: Sample) -> bool:
    """Of a constrained candidate. llguidance also ends one that has run into its limits, as if it were whole."""
    said = sample.reply.said
    is_whole = all(map(is_json, [call.arguments for call in said.calls] or [said.text]))
    return is_whole and sample.finish_reason == "stop" and not sample.schema_error
