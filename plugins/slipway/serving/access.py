"""How the gateway and Airflow call a predictor, which accepts nobody else."""

import hashlib
import hmac
from typing import NamedTuple, Self

TOKEN = "Slipway-Token"
SUBMISSION = "Slipway-Submission"
"""In a request, which submission is to answer. In an answer, which did."""
ALIAS = "Slipway-Alias"
"""A further name that the request may use for the model: its endpoint's."""
CALLER = "Slipway-Caller"
"""Tells callers apart, so that the queue can be fair."""
REQUEST = "Slipway-Request"
"""The id that the answer is to have. It also asks for a tally."""
TALLY = "Slipway-Tally"
"""A header of a whole answer, and a comment near the end of a stream."""


def derived(secret: str, purpose: str) -> str:
    return hmac.new(secret.encode(), purpose.encode(), "sha256").hexdigest()


def service_token(secret: str, service_name: str) -> str:
    """Each service has its own, so that a predictor which was broken into cannot call the others."""
    return derived(secret, f"service {service_name}")


def token_digest(token: str) -> str:
    """All that a predictor is given, so its manifest holds no secret."""
    return hashlib.sha256(token.encode(errors="surrogatepass")).hexdigest()


class Tally(NamedTuple):
    """What a predictor did for one request."""

    input_tokens: int = 0
    output_tokens: int = 0
    is_empty: bool = False
    is_cut_off: bool = False

    def __str__(self) -> str:
        return " ".join(str(int(each)) for each in self)

    @classmethod
    def read(cls, text: str | bytes) -> Self:
        input_tokens, output_tokens, is_empty, is_cut_off = map(int, text.split())
        return cls(input_tokens, output_tokens, bool(is_empty), bool(is_cut_off))
