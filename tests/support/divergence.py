"""How far a build's predictions are from its original's, as stock transformers loads both."""

import tomllib
from itertools import islice
from pathlib import Path

import torch
import transformers

from slipway.chat.formatter import preset
from slipway.chat.messages import Chat
from slipway.chat.prompts.rendering import render_prompt
from slipway.evaluation.conversations import conversations
from slipway.planning.builds.texts import Texts


def held_out_texts():
    """Model-written chats and documents that no build is calibrated or measured on."""
    return Texts(**tomllib.loads(Path(__file__).with_name("held_out.toml").read_text(encoding="utf-8")))


def sample_tokens(folder, rows=4, length=256):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [
        str(render_prompt(Chat.of(talk), preset("chatml"))) for talk in islice(conversations(length, seed=0), rows)
    ]
    return torch.tensor([ids[:length] for ids in tokenizer(texts).input_ids])


def log_probabilities(folder, tokens, **options):
    return each_log_probabilities(folder, [tokens], **options)[0]


def each_log_probabilities(folder, batches, **options):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not loading["missing_keys"]
    with torch.no_grad():
        return [model(tokens).logits.log_softmax(-1) for tokens in batches]


def divergence(original, other):
    """KL, in nats a token."""
    return (original.exp() * (original - other)).sum(-1).mean().item()
