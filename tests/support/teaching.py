"""Teaches a tiny model exact replies, in seconds."""

import torch

from tests.support.models import tiny_model


def taught(lessons, steps=120, **config):
    """Each lesson is a prompt's ids, and those of the reply to it."""
    return train(tiny_model(dtype=torch.float32, initializer_range=0.02, **config), lessons, steps)


def train(model, lessons, steps):
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([torch.tensor(prompt + reply) for prompt, reply in lessons], batch_first=True)
    labels = pad([torch.tensor([-100] * len(prompt) + reply) for prompt, reply in lessons], True, -100)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimizer.step()
    return model
