"""A canary under simulated traffic: sticky users of very unequal activity, some of whom retry or give up."""

import random
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from typing import NamedTuple

from slipway.serving.canary import CanaryState, next_step
from slipway.serving.canary_evidence import Observation
from slipway.settings import Settings
from slipway_gateway.balancer import by_weight

_START, _SETTINGS = datetime(2030, 1, 1, tzinfo=UTC), Settings()
_USERS, _LOOK_EVERY_S, _RETRIES = 3000, 5, 3
_ACTIVITY = list(accumulate(1 / rank for rank in range(1, _USERS + 1)))
"""Zipf's law: the busiest user sends an eighth of all requests."""


class Model(NamedTuple):
    fails_on: float = 0
    hangs_on: float = 0
    """Shares of conversations, in which every request does."""
    empty: float = 0.01
    cut_off: float = 0.05
    median_s: float = 0.3
    tokens: int = 30


class Traffic(NamedTuple):
    per_s: int = 20
    impatient: float = 0.2
    """The share of users who give up after `patience_s`. As many retry what fails."""
    patience_s: float = 1
    strains: tuple = (1,)
    """Each slows both sides down and fails them, for 20 s."""
    streams: bool = True


class User(NamedTuple):
    affinity: bytes
    retries: bool
    patience_s: float
    pace: float
    """Some users' prompts are longer than others'."""
    is_broken: bool
    """Its client sends what fails on any model."""
    luck: float
    """It decides whether a faulty model has trouble with this user's conversation."""


def _user(rng, traffic):
    retries, is_impatient = rng.random() < traffic.impatient, rng.random() < traffic.impatient
    patience_s = traffic.patience_s if is_impatient else 30
    return User(rng.randbytes(16), retries, patience_s, rng.lognormvariate(0, 0.4), rng.random() < 0.01, rng.random())


def _outcome(model, user, rng, traffic, strain):
    token_s = model.median_s / 30 * user.pace * strain * rng.lognormvariate(0, 0.4)
    seconds = token_s * (30 if traffic.streams else model.tokens)
    if user.is_broken or user.luck < model.fails_on or rng.random() < 0.002 * strain:
        return {"failed": True}
    if user.luck < model.hangs_on or seconds > user.patience_s:
        return {"unanswered": True}
    times = {"first_byte_s": seconds} if traffic.streams else {"whole_s": seconds, "token_s": token_s}
    return {"answered": True, "empty": rng.random() < model.empty, "cut_off": rng.random() < model.cut_off} | times


def simulate(candidate, seed, traffic=Traffic()):  # noqa: B008
    """How a canary with the default steps ends, and in how many conversations its candidate had lost a request."""
    rng, users, seen = random.Random(seed), {}, {}
    weight, since, deadline = (
        min(_SETTINGS.canary_steps),
        _START,
        _START + timedelta(seconds=_SETTINGS.canary_deadline_s),
    )
    second = 0
    while True:
        second += _LOOK_EVERY_S
        now, strain = _START + timedelta(seconds=second), traffic.strains[second // 20 % len(traffic.strains)]
        for number in rng.choices(range(_USERS), cum_weights=_ACTIVITY, k=traffic.per_s * _LOOK_EVERY_S):
            user = users[number] = users.get(number) or _user(rng, traffic)
            is_candidate = by_weight({"old": 100 - weight, "new": weight}, user.affinity)[0] == "new"
            for _ in range(1 + _RETRIES * user.retries):
                outcome = _outcome(candidate if is_candidate else Model(), user, rng, traffic, strain)
                new = Observation(number, weight, is_candidate, now, requests=1, **outcome)
                seen[number, weight] = seen[number, weight].merged(new) if (number, weight) in seen else new
                if new.answered:
                    break
        if step := next_step(list(seen.values()), weight, since, deadline, now, _SETTINGS):
            if step.state is not CanaryState.RUNNING:
                return step.state, len(
                    {each.conversation for each in seen.values() if each.is_candidate and each.is_lost}
                )
            weight, since = step.weight, now
