"""Predictors in this process: on the torch engine, or on one that writes given tokens."""

import asyncio

import torch

from slipway.chat.formatter import preset
from slipway.storage.formats import Spec
from slipway.submission.generation import GenerationParams
from slipway_modeling.tokens import Tokens
from slipway_predictor.engines.engine import Sample
from slipway_predictor.engines.torch_engine import TorchEngine
from slipway_predictor.formats import Formats
from slipway_predictor.predictor import Predictor
from slipway_predictor.requests import Call

CPU = torch.device("cpu")


class Writing:
    """Each candidate is a text or its token ids, alone or with its mean log-probability."""

    def __init__(self, tokens, *candidates):
        pairs = [each if isinstance(each, tuple) else (each, 0) for each in candidates]
        self._candidates = [
            (tokens.encode(said, add_opening=False) if isinstance(said, str) and said else said, score)
            for said, score in pairs
        ]
        self.prompts = []

    async def run(self, job):
        self.prompts.append(job.prompt)
        return [self._write(job.new_reply(), ids, score) for ids, score in self._candidates]

    def _write(self, reply, ids, score):
        for token in ids:
            reply.add(token)
            if reply.is_stopped:
                return Sample(reply, score, "stop")
        return Sample(reply, score, "length")


def spec_of(formatter="chatml", reward_formatter=None, **params):
    formatters = {"formatter": preset(formatter), "reward_formatter": reward_formatter and preset(reward_formatter)}
    return Spec(service="chat", model_uri="m", generation_params=GenerationParams(**params), **formatters)


def torch_predictor(folder, spec, device=CPU, tokens=None, reward=None):
    engine = TorchEngine(folder, spec.generation_params, device)
    return predictor_with(spec, tokens or Tokens(folder, spec.formatter), engine, reward)


def complete(folder, prompt, **params):
    """The prediction for a finished prompt, as text or as ids, with no stop words unless they are given."""
    spec = spec_of(**{"stopping_words": ()} | params)
    return asyncio.run(torch_predictor(folder, spec).predict(prompt, Call(spec.generation_params)))


def predictor_with(spec, tokens, engine, reward):
    return Predictor(spec, Formats(spec, tokens, reward), engine)
