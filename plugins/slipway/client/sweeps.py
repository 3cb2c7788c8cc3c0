"""Resubmits a submission once for each combination of some values."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from slipway.client.client import Client
from slipway.core.dags import Started
from slipway.core.errors import Code, SlipwayError
from slipway.core.text import shorten
from slipway.submission.model import Policy
from slipway.submission.resubmit import resubmission_conf
from slipway.submission.status import Action

MAX_VARIANTS = 32


def sweep(
    client: Client, submission_id: str, values: Mapping[str, Sequence[Any]], changes: Mapping[str, Any]
) -> list[Started]:
    """`changes` apply to all. They share a service unless those say otherwise. None starts unless all are valid."""
    if (count := math.prod(map(len, values.values()))) > MAX_VARIANTS:
        message = f"That makes {count:,} variants, and a sweep may have {MAX_VARIANTS}."
        raise SlipwayError(Code.INVALID_SUBMISSION, message, "Give fewer values.")
    variants = []
    for chosen in (dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())):
        label = shorten(" ".join(f"{name}={value}" for name, value in chosen.items()), 200)
        variants.append({"placement": "shared", "model_name": label, **changes, **chosen})
    if original := client.report(submission_id).submission:
        for variant in variants:
            client.validate(resubmission_conf(original, variant, Policy(), keep_developer=False)).accepted()
    return [client.act(submission_id, Action.RESUBMIT, variant) for variant in variants]
